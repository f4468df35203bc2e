"""Puts memory that grows from turn to turn down to the variable and the line that keep it."""

from __future__ import annotations

import ast
import math
import sys
from collections import ChainMap, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torchtriage.guest import places
from torchtriage.guest.memory import holders, keepers
from torchtriage.guest.memory.holders import Path
from torchtriage.guest.memory.keepers import Statement
from torchtriage.guest.memory.ledger import Ledger, allocation_of
from torchtriage.guest.memory.origins import Origin, Site


@dataclass(eq=False)
class Pile:
    ledger: Ledger
    name: str  # of what holds it; empty if that was not found
    site: Site
    loop: str
    origins: set[Origin] = field(default_factory=set)
    keeps_graphs: bool = False
    most_bytes: float = math.inf  # NaN if something bounds it, and we cannot tell at what
    period: float = math.nan  # the turns between additions, if its line waits for a counter
    has_stopped: bool = False  # it did not grow when its loop ran again
    swells: bool = False  # it is one tensor, which is replaced by a longer one
    trains: bool = False
    bytes_per_turn: float = 0
    steps_per_turn: float = 0
    highest_bytes: int = 0
    fills_at_turn: int | None = None
    fitted_without: bool = True
    used_by_backward: bool = False
    released_at_step: int | None = None


@dataclass(frozen=True)
class Rise:
    """What has grown in the turns of a loop that were watched."""

    ledger: Ledger
    loop: str
    turns: int
    rates: dict[Origin, float]  # bytes a turn
    swelling: set[Origin]
    older_than: int  # the serial number at which the latest turn began
    graph_numbers: tuple[int, int]  # of the turns before the latest


def piles_of(rise: Rise) -> list[Pile]:
    running = holders.scopes()
    files = [frame.f_code.co_filename for frame, _ in running if places.is_the_users(frame)]
    files += [file for _, _, (file, _) in rise.rates if file]
    search = _Search(rise, running, list(dict.fromkeys(files)))
    piles: dict[tuple[str, Site], Pile] = {}
    held: dict[Origin, Path] = {}
    graphs: dict[tuple[str, ...], Path] = {}
    for path in holders.tensors_in(running):
        allocation = allocation_of(path.value)
        if not (allocation and allocation.note):
            continue
        serial, origin = allocation.note
        if origin in rise.swelling:
            if search.joins(path):
                held.setdefault(origin, path)
        elif origin in rise.rates and serial <= rise.older_than:
            held.setdefault(origin, path)
        names = tuple(it.name for it in path.outwards())
        if names not in graphs and holders.has_graph_between(path.value, *rise.graph_numbers):
            graphs[names] = path
    graph = max(graphs.values(), key=search.suspicion, default=None)
    for origin in rise.rates:
        holder = held.get(origin) or (None if origin in rise.swelling else graph)
        if holder or origin not in rise.swelling:
            keeper = search.keeper_of(holder) if holder else None
            key = (keeper[0].name, _site(keeper[1])) if keeper else ("", origin[2])
            pile = piles.setdefault(key, Pile(rise.ledger, *key, rise.loop))
            pile.origins.add(origin)
            pile.swells |= origin in rise.swelling
            pile.keeps_graphs |= holder is not None and holder.value.grad_fn is not None
            if holder and keeper:
                rate = sum(rise.rates[it] for it in pile.origins)
                search.weigh(pile, holder, keeper[1], rate)
    return list(piles.values())


def _site(statement: Statement) -> Site:
    return statement.file, statement.node.lineno


class _Search:
    def __init__(
        self, rise: Rise, running: list[tuple[FrameType, dict[str, Any]]], files: list[str]
    ) -> None:
        self._rise, self._running, self._files = rise, running, files
        self._statements: dict[str, list[Statement]] = {}
        self._keepers: dict[int, tuple[Path, Statement] | None] = {}
        self._bounds: dict[tuple[int, ast.stmt], tuple[keepers.Bound, float]] = {}

    def joins(self, path: Path) -> bool:
        """Whether it is made by `x = torch.cat([x, y])`. A batch may just happen to be longer."""
        keeper = self.keeper_of(path)
        joiners = ("cat", "concat", "concatenate", "vstack", "hstack")
        return bool(keeper and any(keepers.mentions(keeper[1].node, it) for it in joiners))

    def suspicion(self, path: Path) -> tuple[bool, bool, bool]:
        """A loss reaches an old graph too, but only what outlives its turn can have kept it."""
        keeper = self.keeper_of(path)
        grows = bool(keeper and keepers.grows(keeper[1].node, keeper[0].name))
        return grows, _collection(path) is not None, path.parent is not None

    def keeper_of(self, path: Path) -> tuple[Path, Statement] | None:
        """The named holder nearest to the tensor that a line of the user's fills, and that line."""
        if id(path) not in self._keepers:
            named = [it for it in path.outwards() if it.name]
            tests: list[Callable[[ast.stmt, str], bool]] = [keepers.grows, keepers.mentions]
            if not _collection(path):
                tests.insert(1, keepers.assigns)
            found = (
                (holder, max(matches, key=self._nearness))
                for test in tests
                for holder in named
                if (matches := [it for it in self._about(holder) if test(it.node, holder.name)])
            )
            self._keepers[id(path)] = next(found, None)
        return self._keepers[id(path)]

    def weigh(self, pile: Pile, path: Path, keeper: Statement, rate: float) -> None:
        """Gives the pile the bound and the period that the source shows."""
        collection = _collection(path)
        holder = next(it for it in (collection or path).outwards() if it.name)
        if (id(holder), keeper.node) not in self._bounds:
            self._bounds[id(holder), keeper.node] = self._bound(holder, keeper)
        bound, pile.period = self._bounds[id(holder), keeper.node]
        items, item_bytes = bound.items, rate
        if collection:
            live = pile.ledger.live()
            item_bytes = sum(n for _, it, n in live if it in pile.origins) / len(collection.value)
            items = getattr(collection.value, "maxlen", None) or items
        elif pile.swells:
            item_bytes = path.value.nbytes / len(path.value)
        pile.most_bytes = (
            items if math.isnan(items) else min(items * item_bytes, bound.turns * rate)
        )

    def _bound(self, holder: Path, keeper: Statement) -> tuple[keepers.Bound, float]:
        statements = self._about(holder, libraries=True)
        scopes = [own for frame, own in self._running if places.is_the_users(frame)]
        scopes += [frame.f_globals for frame, _ in self._running if places.is_the_users(frame)]
        if holder.parent:
            owner = holder.parent.value
            module = sys.modules.get(type(owner).__module__)
            scopes = [{"self": owner}, *scopes, vars(module) if module else {}]
        bounds = keepers.Bounds(holder.name, statements, ChainMap(*scopes), self._rise.turns)
        # The user's line may only call the method that fills it.
        filling = (it for it in statements if keepers.grows(it.node, holder.name))
        fills = keepers.grows(keeper.node, holder.name)
        return bounds.of(keeper if fills else next(filling, keeper)), bounds.period_of(keeper)

    def _about(self, holder: Path, libraries: bool = False) -> list[Statement]:
        """The statements in which the holder's name may mean it."""
        files = list(self._files)
        for path in holder.outwards():
            file = getattr(sys.modules.get(type(path.value).__module__), "__file__", None)
            if file and (places.is_users_file(file) or (libraries and path is holder.parent)):
                files.append(file)
        for frame, own in self._running if holder.parent is None else ():
            if own.get(holder.name) is holder.value and frame.f_code.co_name != "<module>":
                if not places.is_the_users(frame):
                    return []
                lines = [line for _, _, line in frame.f_code.co_lines() if line]
                inside = [
                    it
                    for it in self._of(frame.f_code.co_filename)
                    if min(lines) <= it.node.lineno <= max(lines)
                ]
                if any(keepers.grows(it.node, holder.name) for it in inside) or (
                    holder.name not in frame.f_code.co_freevars
                    and any(keepers.assigns(it.node, holder.name) for it in inside)
                ):
                    return inside
        statements = [it for file in dict.fromkeys(files) for it in self._of(file)]
        return _that_may_mean(holder, statements)

    def _of(self, file: str) -> list[Statement]:
        if file not in self._statements:
            self._statements[file] = keepers.statements_in(file)
        return self._statements[file]

    def _nearness(self, statement: Statement) -> tuple[bool, float]:
        """A tensor is mostly kept soon after it is made, and never by a constructor."""
        made = (line for _, _, (file, line) in self._rise.rates if file == statement.file)
        gaps = (statement.node.lineno - line for line in made)
        gap = min((it if it >= 0 else 1000 - it for it in gaps), default=math.inf)
        return getattr(statement.around[0], "name", "") != "__init__", -gap


def _that_may_mean(holder: Path, statements: list[Statement]) -> list[Statement]:
    """Leaves out those in which its name is that of something else."""
    owner = type(holder.parent.value) if holder.parent else None
    is_attribute = owner and not issubclass(owner, dict | type | FunctionType | ModuleType)

    def may_mean(statement: Statement) -> bool:
        if owner and is_attribute:
            return statement.uses_attribute(holder.name, owner)
        return owner is not None or not statement.has_local(holder.name)

    return [it for it in statements if not keepers.mentions(it.node, holder.name) or may_mean(it)]


def _collection(path: Path) -> Path | None:
    """The longest list or dictionary between the tensor and the nearest attribute or variable."""
    found = max(
        _containers(path),
        key=lambda it: len(it.value) * (type(it.value) is not tuple),
        default=None,
    )
    return found if found and type(found.value) is not tuple else None


def _containers(path: Path) -> Iterator[Path]:
    for inner in path.outwards():
        outer = inner.parent
        if outer and issubclass(type(outer.value), list | tuple | dict | deque | set):
            is_record = inner.name and all(map(str.isidentifier, map(str, outer.value)))
            if not is_record:
                yield outer
                if outer.name:
                    return
