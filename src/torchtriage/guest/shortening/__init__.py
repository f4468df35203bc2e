"""Makes a whole run take seconds, without skipping what would make it crash.

`passes` cuts DataLoaders and `loops` cuts the script's own loops. Both ask `activity` whether
training has shown enough, and `pace` how much time there is. `coverage` says what was left out.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchtriage.guest.records import Records
from torchtriage.guest.settings import Settings

if TYPE_CHECKING:
    from torchtriage.guest.memory.books import Books


def install(settings: Settings, records: Records, books: Books) -> None:
    """Called once torch is imported."""
    from torchtriage.guest.shortening import hugging_face, lightning, loaders
    from torchtriage.guest.shortening.run import Run
    from torchtriage.guest.shortening.steering import Steering

    run = Run(settings, records, books)
    run.activity.watch(on_work=run.check_in, on_step=Steering(run).take_over_loops)
    loaders.install(run)
    lightning.install(run)
    hugging_face.install(run)
