"""Notes where a process stands still, and which collectives a failing rank had reached."""

from __future__ import annotations

import atexit
import os

from torchtriage.guest import places
from torchtriage.guest.hangs import collectives
from torchtriage.guest.run_records import RunRecords
from torchtriage.guest.settings import Settings
from torchtriage.guest.witness import Witness

STUCK_DUMP = ".stuck.txt"


def install(settings: Settings, records: RunRecords, witness: Witness) -> None:
    def record_collectives(_: list[BaseException]) -> None:
        if latest := collectives.latest():
            records.write("collectives", rank=places.rank(), collectives=latest)

    witness.examiners.append(record_collectives)
    if settings.hang_after:
        collectives.switch_on()
        _watch(settings.hang_after, records)


def _watch(limit: float, records: RunRecords) -> None:
    from torchtriage.guest.hangs.watcher import Watcher

    watcher = Watcher(limit, records, forked=False)

    def start_afresh() -> None:
        nonlocal watcher
        watcher = Watcher(limit, records, forked=True)
        watcher.start()

    watcher.start()
    atexit.register(lambda: watcher.stop())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lambda: watcher.hold(),
            after_in_parent=lambda: watcher.release(),
            after_in_child=start_afresh,
        )
