"""Run an unmodified CUDA script on a virtual GPU, and report what the real card would refuse."""

import argparse
import signal
import sys

from torchtriage.cli import output
from torchtriage.diagnosis.findings import Verdict

_STATUS = {Verdict.CLEAN: 0, Verdict.FAULT: 1, Verdict.INCONCLUSIVE: 3}
_DEFAULT_BUDGET_SECONDS = 120
_DAY_SECONDS = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        action="append",
        default=[],
        metavar="NAME",
        help="a card, such as t4 or 'RTX 3060 Ti'; once for each card (default: one A100 40GB)",
    )
    parser.add_argument(
        "--steps",
        type=_positive,
        default=3,
        metavar="N",
        help="batches to run of each pass over the data, besides its last (default: 3)",
    )
    parser.add_argument(
        "--all-batches", action="store_true", help="go through all the data, to find a bad sample"
    )
    parser.add_argument(
        "--values", action="store_true", help="compute every value on the CPU; slow, but no guesses"
    )
    parser.add_argument(
        "--time-budget",
        type=_positive,
        metavar="SECONDS",
        help=f"when to stop (default: {_DEFAULT_BUDGET_SECONDS}; with --all-batches, a day)",
    )
    output.add_report_arguments(parser)
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="any command line, such as: train.py --lr 1, or: torchrun --nproc_per_node=2 train.py",
    )


def run(options: argparse.Namespace) -> int:
    # Imported here, so that the other commands start without them.
    from torchtriage.recorder.launch import BadCommand
    from torchtriage.rehearsal import Plan, rehearse
    from torchtriage.rehearsal.cards import UnknownCard

    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        raise output.UsageError("rehearse needs a command, such as: rehearse --gpu t4 train.py")
    output.refuse_to_overwrite(command, options)
    budget = options.time_budget or (
        _DAY_SECONDS if options.all_batches else _DEFAULT_BUDGET_SECONDS
    )
    plan = Plan(options.gpu, options.steps, options.all_batches, options.values, budget)
    # Being told to stop must still end the script and clear up after it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        diagnosis = rehearse(command, plan, output.owns_standard_output(options))
    except (BadCommand, UnknownCard) as error:
        raise output.UsageError(str(error)) from error
    output.show(diagnosis, options)
    return _STATUS[diagnosis.verdict]


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < len(text.lstrip("0")) < 10):
        raise argparse.ArgumentTypeError("must be a whole number from 1 to 999999999")
    return int(text)
