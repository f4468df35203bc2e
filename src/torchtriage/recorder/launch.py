"""Runs the user's command with the guest in each of its Python processes."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from torchtriage import guest
from torchtriage.guest.records import STOP_MARK
from torchtriage.guest.settings import VARIABLE, Settings

_BOOT_FOLDER = Path(guest.__file__).with_name("boot")
_POLL_SECONDS = 0.05
# After one rank was stopped, the others get this long to write their last records.
_STOP_GRACE_SECONDS = 3
# The guest keeps the deadline between steps. This is for a script that is stuck inside one.
_DEADLINE_GRACE_SECONDS = 30


class BadCommand(Exception):
    """Its text is one line for the user."""


def resolve(command: Sequence[str], needs_guest: bool = True) -> list[str]:
    """`train.py --lr 1` is short for the Python on PATH."""
    program, *arguments = command
    if program.endswith(".py"):
        python = shutil.which("python") or shutil.which("python3")
        if not os.path.isfile(program):
            raise BadCommand(f"{program}: no such file")
        if not python:
            raise BadCommand("there is no python on PATH; name the interpreter in the command")
        return [python, *command]
    if not shutil.which(program):
        raise BadCommand(f"{program}: no such command")
    if needs_guest and Path(program).name.startswith("python"):
        for argument in arguments:
            if not argument.startswith("-") or argument in ("-c", "-m"):
                break
            if re.match(r"-[a-bd-lnp-zA-V]*[IES]", argument):
                raise BadCommand(f"python {argument} shuts torchtriage out; leave that flag off")
    return list(command)


def environment_for(settings: Settings) -> dict[str, str]:
    python_path = filter(None, [str(_BOOT_FOLDER), os.environ.get("PYTHONPATH")])
    return {**os.environ, VARIABLE: settings.encode(), "PYTHONPATH": os.pathsep.join(python_path)}


def launch(
    command: list[str],
    settings: Settings,
    output_to_stderr: bool,
    spawn: Callable[[Callable[[], psutil.Popen]], psutil.Popen],
) -> tuple[int, bool]:
    """The command's exit status, and whether it had to be killed for overrunning."""
    encoded = settings.encode()
    environment = {
        **os.environ,
        VARIABLE: encoded,
        "PYTHONPATH": _put_first(_BOOT_FOLDER, "PYTHONPATH"),
        "LD_LIBRARY_PATH": _put_first(_empty_driver(settings), "LD_LIBRARY_PATH"),
    }
    stdout = sys.stderr if output_to_stderr else None
    try:
        process = spawn(lambda: psutil.Popen(command, env=environment, stdout=stdout))
    except OSError as error:
        raise BadCommand(f"{command[0]}: {error.strerror}") from error
    stop_mark = Path(settings.records, STOP_MARK)
    give_up_at, stopped = settings.deadline + _DEADLINE_GRACE_SECONDS, False
    try:
        while time.time() < give_up_at:
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                return int(process.wait(_POLL_SECONDS) or 0), False
            if not stopped and stop_mark.exists():
                give_up_at, stopped = time.time() + _STOP_GRACE_SECONDS, True
        return 0, not stopped
    finally:
        _kill_what_is_left(process, encoded)


def _put_first(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _empty_driver(settings: Settings) -> Path:
    """Found first, these make loading the driver fail: no library can reach a real card."""
    folder = Path(settings.records).with_name("no-driver")
    folder.mkdir()
    for name in ("libcuda.so", "libcuda.so.1"):
        (folder / name).touch()
    return folder


def _kill_what_is_left(process: psutil.Process, encoded_settings: str) -> None:
    """Orphans are found by our settings in their environment, which name this rehearsal alone."""
    left = [
        other
        for other in psutil.process_iter(["environ"])
        if (other.info["environ"] or {}).get(VARIABLE) == encoded_settings
    ]
    with contextlib.suppress(psutil.Error):
        left += [*process.children(recursive=True), process]
    for other in left:
        with contextlib.suppress(psutil.Error):
            other.kill()
    # An orphan stays a zombie until init reaps it, so do not wait for long.
    psutil.wait_procs(left, timeout=0.2)
