"""The one meeting of a step: each rank says how its share went, and then gradients are reduced."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import Module, SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel

from torchtriage.training.reducer import Reducer

_MAX_ERROR_CHARACTERS = 400


class Report(NamedTuple):
    items: float  # that its mean is over
    share: float  # of the sampler's global batch
    seconds: float  # of its own work, without its waits for the others
    batches_drawn: float  # from its sampler, prefetched ones included
    failed: float = 0


class Ranks:
    def __init__(self, wrappers: Sequence[DistributedDataParallel]) -> None:
        self._group = wrappers[0].process_group
        self._reducers = [Reducer(wrapper) for wrapper in wrappers]
        self.parameters = [p for reducer in self._reducers for p in reducer.parameters]
        self.rank = distributed.get_rank(self._group)
        self.size = distributed.get_world_size(self._group)
        self.device = self.parameters[0].device

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for reducer in self._reducers:
                stack.enter_context(reducer.silenced())
            yield

    def meet(self, report: Report, used: Sequence[bool]) -> tuple[list[Report], list[bool]]:
        """All reports, and which parameters have a gradient anywhere. Raises if a rank failed."""
        reports, used_anywhere = self._exchange(report, used)
        if any(report.failed for report in reports):
            first, text = self._first_failure(reports, "")
            full = text.startswith("OutOfMemoryError")
            kind = torch.cuda.OutOfMemoryError if full else RuntimeError
            raise kind(f"Rank {first} failed in its share of the batch, with {text}")
        return reports, used_anywhere

    def announce(self, error: Exception) -> None:
        """In place of `meet`, on a rank that has failed."""
        reports, _ = self._exchange(Report(0, 0, 0, 0, failed=1), [False] * len(self.parameters))
        self._first_failure(reports, f"{type(error).__name__}: {error}")

    def reduce(self, used: Sequence[bool], loss: Tensor | None, weight: float) -> Tensor:
        """Averages the gradients, and returns the sum of the ranks' weighted losses."""
        dtype = torch.promote_types(self.parameters[0].real.dtype, torch.float32)
        own = torch.zeros((), dtype=dtype, device=self.device) if loss is None else loss
        total = own.to(self.device, dtype).reshape(()) * weight
        summing = distributed.all_reduce(total, group=self._group, async_op=True)
        for reducer in self._reducers:
            reducer.reduce(used[: len(reducer.parameters)])
            used = used[len(reducer.parameters) :]
        assert summing
        summing.wait()
        return total

    def _exchange(self, report: Report, used: Sequence[bool]) -> tuple[list[Report], list[bool]]:
        width = len(report)
        slots = [0.0] * (width * self.size)
        slots[width * self.rank : width * (self.rank + 1)] = report
        sums = self._summed([*slots, *used])
        reports = [Report(*sums[width * rank : width * (rank + 1)]) for rank in range(self.size)]
        return reports, [bool(users) for users in sums[len(slots) :]]

    def _first_failure(self, reports: Sequence[Report], own_error: str) -> tuple[int, str]:
        """All are told the error, since a launcher may kill that rank before it has printed it."""
        first = next(rank for rank, report in enumerate(reports) if report.failed)
        text = own_error[:_MAX_ERROR_CHARACTERS] if self.rank == first else ""
        codes = self._summed([*map(ord, text.ljust(_MAX_ERROR_CHARACTERS, "\0"))])
        return first, "".join(chr(int(code)) for code in codes if code)

    def _summed(self, numbers: list[float]) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, group=self._group)
        return tensor.tolist()


def communicating_layers(modules: Sequence[Module]) -> list[Module]:
    """Those in whose forward pass a rank with more pieces than the others would wait for ever."""
    return [
        module
        for module in modules
        if isinstance(module, SyncBatchNorm)
        or type(module).__module__.startswith("torch.distributed.fsdp")
    ]


def refuse_if_communicating(layers: Sequence[Module]) -> None:
    layer = next((it for it in layers if it.training or not isinstance(it, SyncBatchNorm)), None)
    if layer is not None and has_other_processes():
        instead = (
            "BatchNorm or GroupNorm, or put these layers in eval mode"
            if isinstance(layer, SyncBatchNorm)
            else "DistributedDataParallel"
        )
        raise ValueError(
            f"MicroBatcher cannot train {type(layer).__name__}, which needs every rank in each "
            f"forward pass. Use {instead}."
        )


def has_other_processes() -> bool:
    started = distributed.is_available() and distributed.is_initialized()
    return started and distributed.get_world_size() > 1
