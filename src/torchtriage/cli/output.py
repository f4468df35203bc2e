"""Where a command's report goes."""

import argparse
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from torchtriage.diagnosis.findings import Diagnosis
from torchtriage.report import as_json, terminal

STANDARD_OUTPUT = "-"
_WIDTHS = range(60, 111)
_DRAWING_IN_ASCII = str.maketrans("│█▒░", "|#+.")


class UsageError(Exception):
    """A wrong call or unreadable input. Its text is one line for the user."""


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", metavar="PATH", help="also write the report as JSON; - is standard output"
    )


def owns_standard_output(options: argparse.Namespace) -> bool:
    """Whether a report goes there, so that everything else must go to standard error."""
    return bool(options.json == STANDARD_OUTPUT)


def refuse_to_overwrite(inputs: Iterable[str], options: argparse.Namespace) -> None:
    target = options.json
    if target and os.path.isfile(target):
        if any(os.path.isfile(path) and os.path.samefile(path, target) for path in inputs):
            raise UsageError(f"{target}: is an input; the report would overwrite it")
        # `--json crash.log`, with the report's own name forgotten, must not destroy the log.
        with open(target, "rb") as existing:
            start = existing.read(1)
        if start not in (b"", b"{") and not target.endswith(".json"):
            raise UsageError(
                f"{target}: exists and is not a report; --json takes the report's path"
            )


def show(diagnosis: Diagnosis, options: argparse.Namespace) -> None:
    screen = sys.stderr if options.json == STANDARD_OUTPUT else sys.stdout
    width = min(max(shutil.get_terminal_size((100, 24)).columns, _WIDTHS[0]), _WIDTHS[-1])
    understands_colour = os.name != "nt" or "WT_SESSION" in os.environ
    colour = screen.isatty() and understands_colour and not os.environ.get("NO_COLOR")
    text = terminal.render(diagnosis, width, colour)
    unicode = (screen.encoding or "").lower().startswith("utf")
    screen.write(text if unicode else text.translate(_DRAWING_IN_ASCII))
    if options.json == STANDARD_OUTPUT:
        sys.stdout.write(as_json.render(diagnosis))
    elif options.json:
        try:
            Path(options.json).write_text(as_json.render(diagnosis), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"{options.json}: {error.strerror}") from error
