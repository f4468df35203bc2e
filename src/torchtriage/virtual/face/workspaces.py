"""The settings of cuBLAS's and cuDNN's workspaces, which last as long as the machine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchtriage.virtual.face.replacing import bind, nothing, stored
from torchtriage.virtual.kernels.scratch import blas, cudnn

if TYPE_CHECKING:
    from torchtriage.virtual.machine import Machine


def install(machine: Machine) -> None:
    workspaces = blas.workspaces
    machine.on_switch_off(workspaces.forget)
    machine.on_switch_off(cudnn.chosen.clear)
    bind(
        machine,
        _cuda_clearCublasWorkspaces=workspaces.clear,
        _cuda_getCublasWorkspaceSize=lambda: workspaces.size(
            machine.visible[machine.current_device()]
        ),
        _cuda_setCublasWorkspaceSize=workspaces.choose_size,
        _cuda_resetCublasWorkspaceSize=workspaces.choose_size,
        # cuBLASLt works inside cuBLAS's workspace.
        _cuda_resetCublasLtWorkspaceSize=nothing,
        **stored("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize", 1 << 20),
        **stored("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit", 10),
        **stored(
            "_cuda_get_conv_benchmark_empty_cache", "_cudnn_set_conv_benchmark_empty_cache", True
        ),
    )
