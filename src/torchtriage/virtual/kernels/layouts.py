"""Where the results of CUDA's kernels are laid out otherwise than the meta device's."""

from __future__ import annotations

from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from torchtriage.virtual.kernels.operator import Call
from torchtriage.virtual.values.host import replace

_ALWAYS_CONTIGUOUS = {
    "_log_softmax",
    "_log_softmax_backward_data",
    "_softmax",
    "_softmax_backward_data",
    "native_group_norm",
    "native_group_norm_backward",
    "native_layer_norm",
    "native_layer_norm_backward",
    "nll_loss2d_backward",
    "nll_loss_backward",
}
# Their results have the memory format that this argument suggests.
_FORMAT_OF = {
    "cudnn_batch_norm": "input",
    "cudnn_batch_norm_backward": "input",
    "native_dropout_backward": "grad_output",
}


def as_on_cuda(call: Call, result: Any) -> Any:
    name = call.operator.name
    if call.operator.outs:
        return result
    if name in ("convolution", "convolution_backward"):
        return _in_format(result, convolution_format(call), call["weight"].dim())
    if name in _FORMAT_OF:
        leader = call[_FORMAT_OF[name]]
        return _in_format(result, suggest_memory_format(leader), leader.dim())
    if name in _ALWAYS_CONTIGUOUS:
        return replace(torch.Tensor, torch.Tensor.contiguous, result)
    return result


def convolution_format(call: Call) -> torch.memory_format:
    """Channels come last if they do in the input or in the weight."""
    forms = {suggest_memory_format(call[name]) for name in ("input", "weight")}
    forms.discard(torch.contiguous_format)
    suits_cudnn = call["input"].dtype != torch.float64
    return forms.pop() if forms and suits_cudnn else torch.contiguous_format


def _in_format(result: Any, form: torch.memory_format, rank: int) -> Any:
    def laid_out(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, memory_format=form) if tensor.dim() == rank else tensor

    return replace(torch.Tensor, laid_out, result)
