"""What a process holds on a card outside PyTorch's allocator. docs/allocator.md has the sources."""

from __future__ import annotations

from torchtriage.catalog.cards import Card
from torchtriage.virtual.allocator.settings import MIB, round_up

# The driver sets aside a stack and local memory for every thread that can be resident at once.
_BYTES_A_THREAD = 1900
_FIXED_MIB = 30
# Kernels and handles are loaded when a library is first used.
_LIBRARY_MIB = {"cublas": 26, "cudnn": 4, "nccl": 0}


def context_bytes(card: Card) -> int:
    threads = card.sm_count * card.threads_per_sm
    return round_up(_FIXED_MIB * MIB + threads * _BYTES_A_THREAD, 2 * MIB)


def library_bytes(library: str) -> int:
    return _LIBRARY_MIB[library] * MIB
