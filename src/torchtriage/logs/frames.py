"""Reads the frames of a traceback, in each of the ways that they are printed."""

import re
from dataclasses import dataclass, field, replace

from torchtriage.evidence import Frame

_MAX_FRAMES = 200

_FRAME_STYLES = [
    re.compile(pattern)
    for pattern in (
        # Python, also with the word "File" clipped or its quotes damaged
        r"[\"'\ufffd](?P<file>[^\"'\ufffd]{1,400})[\"'\ufffd],? ?line (?P<line>\d{1,9})"
        r"(?:,? in ?(?P<function>\S*)(?: +(?P<code>.*))?)?",
        # Spyder and IPython 8; rich
        r"^(?:File )?(?P<file>[^(]{0,400}(?:\.py|\.ipynb|>)):(?P<line>\d{1,9})"
        r"(?:,? in ?(?P<function>[\w.<>]*)|$)",
        # A notebook's cell; Databricks
        r"^(?:File )?(?P<file>(?:Cell|Input) In ?\[\d+\]|<command-\d+>)"
        r"(?:, line (?P<line>\d{1,9}))?(?:, in (?P<function>[\w.<>]*).*)?$",
        # IPython 7 and Colab, which show the line only by an arrow
        r"^\[?(?P<file><ipython-input-[\w-]+>|[/~A-Z][^(\]]{0,400}\.py)(?:\]\(\S*\))?"
        r" in ?(?P<function>[\w.<>]*)",
    )
]
_PATH_START = re.compile(r"(?:/|[A-Za-z]:\\)[^ :]{40,400}:?")
_SOURCE_CONTEXT = re.compile(r"(?P<arrow>-+> ?|❱ ?)?(?P<line>\d{1,6})(?: +|$)[ │]*(?P<code>.*)")
_DECORATION = re.compile(r"[\^~ ]+$|[-╭╰─]{5}|\(\.\.\.\)|\.\.\.<\d+ lines>|\[Previous line rep")
_PROSE = re.compile(r"[A-Za-z][\w:.-]*(?: [\w:.,'/-]+){3}")
_STATEMENT = re.compile(
    r"(return|raise|for|if|elif|while|with|from|import|assert|yield|await|except|del)\b"
)
_NATIVE_FRAME = re.compile(r"frame #\d+: |#?\d+ +0x[0-9a-f]{8}|#\d+ \S+ from \S+$")


@dataclass
class Stack:
    """The frames that one process has printed since its last exception."""

    whole: bool = False  # we saw the header, so the first frame is the outermost
    frames: list[Frame] = field(default_factory=list)
    _expects_code: bool = False
    _path_start: str = ""  # rich wraps a long path over several lines

    def take(self, text: str) -> bool:
        """Takes the line if it is a frame, or source code or decoration under one."""
        path_start, self._path_start = self._path_start, ""
        if _PATH_START.fullmatch(path_start + text):
            self._path_start = path_start + text
        elif frame := _frame(path_start + text):
            self.frames.append(frame)
            if len(self.frames) > _MAX_FRAMES:
                del self.frames[_MAX_FRAMES // 2]
            self._expects_code = not frame.code
            return True
        if context := _SOURCE_CONTEXT.match(text):
            return self._take_context(context)
        return bool(_DECORATION.match(text))

    def take_code(self, text: str) -> bool:
        """Takes the line if it is the source line under the latest frame."""
        expected, self._expects_code = self._expects_code, False
        if not expected or (_PROSE.match(text) and not _STATEMENT.match(text)):
            return False
        self.frames[-1] = replace(self.frames[-1], code=text)
        return True

    def _take_context(self, context: re.Match[str]) -> bool:
        if context["arrow"]:
            frame = self.frames.pop() if self.frames else Frame("", 0, "")
            self.frames.append(replace(frame, line=int(context["line"]), code=context["code"]))
        self._expects_code = False
        return bool(self.frames)


def dumped_frames(dump: str) -> tuple[Frame, ...]:
    """One thread of a faulthandler dump, which has the innermost frame first."""
    stack = Stack()
    for line in dump.splitlines():
        stack.take(line.strip())
    return tuple(reversed(stack.frames))


def is_native_frame(text: str) -> bool:
    return bool(_NATIVE_FRAME.match(text))


def is_statement(text: str) -> bool:
    return bool(_STATEMENT.match(text))


def _frame(text: str) -> Frame | None:
    if not ("line " in text or ".py" in text or " In" in text or "ipy" in text):
        return None
    for style in _FRAME_STYLES:
        if found := style.search(text):
            parts = found.groupdict(default="")
            line = int(parts.get("line") or 0)
            return Frame(parts["file"], line, parts["function"], parts.get("code", ""))
    return None
