"""The workspaces that cuDNN's engines ask for."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

import torch

from torchtriage.catalog.cards import Card
from torchtriage.virtual.kernels.scratch.recipe import round_up

_VECTOR_BYTES = 16  # tensor cores read channels in groups of this size


class Pass(enum.Enum):
    FORWARD = enum.auto()
    DATA = enum.auto()  # the gradient of the input
    FILTER = enum.auto()  # the gradient of the weight


@dataclass(frozen=True)
class Convolution:
    card: Card
    direction: Pass
    source: tuple[int, ...]
    weight: tuple[int, ...]
    target: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.source, self.weight, self.target


def workspace_sizes(problem: Convolution, allow_tf32: bool, deterministic: bool) -> list[int]:
    """Of the engines that can run it, in the order in which PyTorch would try them."""
    itemsize, capability = problem.dtype.itemsize, problem.card.capability
    tf32 = problem.dtype == torch.float32 and allow_tf32 and capability >= (8, 0)
    if not tf32 and not (itemsize == 2 and capability >= (7, 0)):
        return []
    source, weight, target = (
        round_up(shape[1] * itemsize, _VECTOR_BYTES) * math.prod((shape[0], *shape[2:]))
        for shape in problem.shapes
    )
    if problem.channels_last and not tf32:
        return []
    if problem.weight[1] < 8:
        return []
    if problem.direction is Pass.FORWARD and tf32:
        return [source + weight]
    return [source + weight + target]
