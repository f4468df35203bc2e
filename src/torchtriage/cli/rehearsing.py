"""What `rehearse` and `fit` have in common."""

import argparse
import signal
import sys
from collections.abc import Callable

from torchtriage.cli import output
from torchtriage.diagnosis.findings import Diagnosis, Verdict

STEPS = 3
BUDGET_SECONDS = 120
STATUS = {Verdict.CLEAN: 0, Verdict.FAULT: 1, Verdict.INCONCLUSIVE: 3}


def add_arguments(parser: argparse.ArgumentParser, command_help: str) -> None:
    parser.add_argument(
        "--gpu",
        action="append",
        default=[],
        metavar="NAME",
        help="a card, such as t4 or 'RTX 3060 Ti'; once for each card "
        "(default: this machine's, or else one A100 40GB)",
    )
    output.add_report_arguments(parser)
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="COMMAND", help=command_help)


def answer(options: argparse.Namespace, work: Callable[[list[str]], Diagnosis]) -> int:
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        name = options.command
        raise output.UsageError(f"{name} needs a command, such as: {name} --gpu t4 train.py")
    output.refuse_to_overwrite(command, options)
    if sys.platform == "win32":
        headline = "The virtual card does not run on native Windows."
        diagnosis = Diagnosis(Verdict.INCONCLUSIVE, headline, next_steps=("Rehearse inside WSL.",))
    else:
        diagnosis = _guarded(work, command)
    output.show(diagnosis, options)
    return STATUS[diagnosis.verdict]


def _guarded(work: Callable[[list[str]], Diagnosis], command: list[str]) -> Diagnosis:
    from torchtriage.recorder.launch import BadCommand
    from torchtriage.rehearsal.cards import UnknownCard

    # Being told to stop must still end the script and clear up after it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return work(command)
    except (BadCommand, UnknownCard) as error:
        raise output.UsageError(str(error)) from error


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < len(text.lstrip("0")) < 10):
        raise argparse.ArgumentTypeError("must be a whole number from 1 to 999999999")
    return int(text)
