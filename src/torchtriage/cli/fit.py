"""Find the largest batch that fits a card, by rehearsing the script."""

import argparse
import sys

from torchtriage.cli import rehearsing
from torchtriage.diagnosis.findings import Diagnosis
from torchtriage.report.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rehearsing.add_arguments(
        parser,
        "any command line, with {} for the batch size; "
        "without one, the training DataLoader's batch size is varied",
    )
    parser.add_argument(
        "--time-budget",
        type=rehearsing.positive,
        default=rehearsing.BUDGET_SECONDS,
        metavar="SECONDS",
        help="for each trial (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    def work(command: list[str]) -> Diagnosis:
        # Imported here, so that the other commands start without them.
        from torchtriage.rehearsal.fit import fit
        from torchtriage.rehearsal.stage import Plan

        plan = Plan(options.gpu, rehearsing.STEPS, False, False, options.time_budget)
        return fit(command, plan, _say)

    return rehearsing.answer(options, work)


def _say(text: str) -> None:
    for line in text.splitlines():
        print(printable(line), file=sys.stderr, flush=True)
