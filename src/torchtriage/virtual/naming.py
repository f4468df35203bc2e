"""How types and operands are named in PyTorch's messages, and in ours."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from torchtriage.virtual.listener import Operand

_SCALAR_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.bool: "Bool",
}
_CPP_TYPES = {
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long int",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def scalar_type(dtype: torch.dtype) -> str:
    return _SCALAR_TYPES.get(dtype) or dtype_name(dtype)


def cpp_type(dtype: torch.dtype) -> str:
    return _CPP_TYPES.get(dtype) or dtype_name(dtype)


def as_operands(tensors: Mapping[str, torch.Tensor | None]) -> tuple[Operand, ...]:
    return tuple(
        Operand(name, tuple(tensor.shape), dtype_name(tensor.dtype), str(tensor.device))
        for name, tensor in tensors.items()
        if tensor is not None
    )
