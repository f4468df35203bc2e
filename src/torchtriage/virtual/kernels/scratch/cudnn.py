"""How PyTorch settles on one of cuDNN's engines, and so on a workspace (`Conv_v8.cpp`)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from torchtriage.virtual.kernels.scratch.engines import Convolution, workspace_sizes

if TYPE_CHECKING:
    from torchtriage.virtual.machine import Machine

_LABEL = "cudnn-workspace"
# The workspace of the engine that last ran each convolution.
chosen: dict[tuple[object, ...], int] = {}


class Choice:
    def __init__(self, problem: Convolution) -> None:
        self._problem = problem
        self._key = repr(problem)  # a string keeps its hash

    def run(self, machine: Machine, device: int) -> None:
        """Never fails: some engine needs no workspace."""
        settings = _allows_tf32(), _is_deterministic()
        key = self._key, device, settings
        if key in chosen and _fits(machine, device, chosen[key]):
            return
        memory = machine.memory_of(device)
        memory.load("cudnn")
        sizes = workspace_sizes(self._problem, *settings)
        if torch._C._get_cudnn_benchmark():
            # They are all timed in one workspace. The heuristic's favourite is taken to win.
            available = memory.largest_available()
            sizes = [nbytes for nbytes in sizes if nbytes <= available]
            trial = max(sizes, default=0)
            while not _fits(machine, device, trial):
                trial //= 2
            sizes = [nbytes for nbytes in sizes if nbytes <= trial]
            if torch._C._cuda_get_conv_benchmark_empty_cache():
                memory.empty_cache()
        chosen[key] = next((nbytes for nbytes in sizes if _fits(machine, device, nbytes)), 0)


def _fits(machine: Machine, device: int, nbytes: int) -> bool:
    workspace = machine.try_scratch(nbytes, device, _LABEL) if nbytes else None
    if workspace is not None:
        workspace.release()
    return workspace is not None or not nbytes


def _allows_tf32() -> bool:
    return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def _is_deterministic() -> bool:
    return torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
