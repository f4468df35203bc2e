"""The IPython extension, for Jupyter, Colab and Spyder: `%load_ext torchtriage`."""

import sys
from typing import Any

from torchtriage.notebook import failures
from torchtriage.report import terminal

_WIDTH = 100
_USAGE = """\
%triage memory    lists the variables, stored outputs and traceback that hold GPU memory
%triage free      drops the stored outputs and the traceback, and empties PyTorch's cache"""


def load(shell: Any) -> None:
    shell.events.register("post_run_cell", _after_cell)
    shell.register_magic_function(lambda line: _triage(shell, line), magic_name="triage")


def unload(shell: Any) -> None:
    shell.events.unregister("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    error = result and result.error_in_exec
    if error and (diagnosis := failures.diagnose_cell(error)):
        text = terminal.render(diagnosis, _WIDTH, colour=False)
        print(f"\n{terminal.fit_for(sys.stdout, text)}", end="")


def _triage(shell: Any, line: str) -> None:
    torch = sys.modules.get("torch")
    if line.strip() not in ("memory", "free"):
        print(_USAGE)
    elif not (torch and torch.cuda.is_initialized()):
        print("This kernel has not used a GPU. `!nvidia-smi` lists the processes that do.")
    else:
        from torchtriage.notebook import holders

        if line.strip() == "free":
            holders.free(shell)
        print(holders.describe(shell))
