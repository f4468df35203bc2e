"""Chooses the lines of the command's output that tell of trouble. The rest is never stored."""

import codecs
import re
import time
from datetime import datetime, timezone

from torchtriage.guest.privacy import without_private
from torchtriage.logs.lines import MAX_LINE_CHARACTERS, without_escapes
from torchtriage.logs.progress import is_progress
from torchtriage.logs.severity import raised_exception

STAMP = "%Y-%m-%dT%H:%M:%S.%fZ"

_ALARM = re.compile(
    r"error|exception|traceback|assert|fatal|fail|\bfault|kill|signal|\bsig[a-z]{3,4}\b|abort"
    r"|terminat|warn|of memory|\boom|nccl|cudnn|cublas|nvrm|cancelled|exit ?code|core dumped"
    r"|what\(\)|no space|created device|xla backend|interrupt|illegal|time limit|preempt"
)
_RANK = re.compile(r"\[(?:rank|default)\d+\]: ?")
_ONLY_NUMBERS = re.compile(r"[\s\[\]\d.,e+-]*(?:(?:nan|inf)[\s\[\]\d.,e+-]*)*(?:\).*|\w+=.*)?")
_KERNEL_THREAD = re.compile(r"block: \[[\d,]+\], thread: \[[\d,]+\]")
_LINES_OF_A_MESSAGE = 4
_MAX_LINES_AT_ONCE = 1500


class TroubleFilter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = self._last_kept = ""
        self._in_message = False
        self._lines_owed = 0

    def lines(self, data: bytes, final: bool = False) -> bytes:
        """Each with the time before it."""
        text = self._unfinished + self._decoder.decode(data, final) + ("\n" if final else "")
        *lines, unfinished = text.replace("\r", "\n").split("\n")
        self._unfinished = unfinished[-MAX_LINE_CHARACTERS:]
        cleaned = (without_escapes(line)[:MAX_LINE_CHARACTERS] for line in lines if line)
        kept = [line for line in cleaned if self._tells(line)]
        if len(kept) > _MAX_LINES_AT_ONCE:
            kept = kept[: _MAX_LINES_AT_ONCE // 2] + kept[-_MAX_LINES_AT_ONCE // 2 :]
        stamp = datetime.fromtimestamp(time.time(), timezone.utc).strftime(STAMP)
        return "".join(f"{stamp} {without_private(line)}\n" for line in kept).encode()

    def _tells(self, line: str) -> bool:
        content, lower = _RANK.sub("", line, count=1), line.lower()
        if _ONLY_NUMBERS.fullmatch(content) and not _ALARM.search(lower):
            return False  # the rows of a tensor
        if self._in_message and content.startswith((" ", "│", "frame #")):
            return True
        owed, self._lines_owed = self._lines_owed, max(0, self._lines_owed - 1)
        alarming = bool(_ALARM.search(lower))
        if alarming and (raised_exception(content) or content.rstrip().endswith(":")):
            self._lines_owed = _LINES_OF_A_MESSAGE
        elif not (alarming or owed) or (is_progress(lower) and not _is_grave(lower)):
            self._in_message, self._lines_owed = False, 0
            return False
        # One failed assert is printed by thousands of threads.
        said = _KERNEL_THREAD.sub("", line)
        repeated, self._last_kept, self._in_message = said == self._last_kept, said, True
        return not repeated


def _is_grave(lower: str) -> bool:
    """A line of metrics may hold `error`, but an error may also be glued to a progress bar."""
    return any(word in lower for word in ("traceback", "assert", "error:", "of memory", "killed"))
