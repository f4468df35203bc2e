"""Keeps the start and the end of what was read, for the reports that show the log."""

from collections.abc import Iterable, Iterator

from torchtriage.evidence.passages import Passage
from torchtriage.logs.bounded import FirstAndLast
from torchtriage.logs.lines import without_escapes
from torchtriage.logs.skim import Block

# A block of text takes the room of this many other observations.
_ROOM_PER_BLOCK = 20


class PassageKeeper:
    def __init__(self, source: str, room: int) -> None:
        self._source = source
        self._blocks = FirstAndLast[int, Block](max(1, room // _ROOM_PER_BLOCK))

    def passing(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for position, block in enumerate(blocks):
            self._blocks.add(position, block)
            yield block

    def finish(self) -> list[Passage]:
        return [
            Passage(self._source, block.first_line, without_escapes(block.text))
            for block in self._blocks
        ]
