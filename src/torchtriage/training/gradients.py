"""Keeps one call's gradients apart from earlier ones, so that a failed try can be thrown away."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

_Accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_Grads = tuple[Tensor | None, ...]
_LARGE_WEIGHT_ELEMENTS = 2**20


def _nodes_behind(loss: Tensor) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from here would write, the model's or not."""
    return [node.variable for node in _nodes_behind(loss) if type(node) is _Accumulator]


@contextlib.contextmanager
def adding_each_use_at_once(loss: Tensor) -> Iterator[None]:
    """Spares two copies of the gradient of each large weight that the loss uses more than once.

    Autograd holds the first use's gradient until the last arrives, and sums them in a third tensor.
    """
    uses = defaultdict(list)
    for node in _nodes_behind(loss):
        for position, (following, _) in enumerate(node.next_functions):
            if type(following) is _Accumulator:
                uses[following].append((node, position))
    with contextlib.ExitStack() as hooks:
        for accumulator, users in uses.items():
            leaf = accumulator.variable
            hooked = leaf._backward_hooks or leaf._post_accumulate_grad_hooks
            if len(users) > 1 and leaf.numel() >= _LARGE_WEIGHT_ELEMENTS and not hooked:
                for node, position in users:
                    hooks.enter_context(node.register_hook(partial(_add_now, leaf, position)))
        yield


def _add_now(leaf: Tensor, position: int, grads: _Grads, _: _Grads) -> _Grads:
    grad = grads[position]
    if grad is None or grad.is_sparse or (leaf.grad is not None and leaf.grad.is_sparse):
        return grads
    leaf.grad = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).add_(grad)
    return (*grads[:position], None, *grads[position + 1 :])


class Gradients:
    """While this is in use, `.grad` holds only what the present try has added."""

    def __init__(self, tight: bool) -> None:
        self.tight = tight  # memory has run out before, so it is worth time to save some
        self._leaves: dict[int, Tensor] = {}
        self._earlier: dict[int, Tensor] = {}

    def watch(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._leaves:
                self._leaves[id(leaf)] = leaf
                if leaf.grad is not None:
                    self._earlier[id(leaf)], leaf.grad = leaf.grad, None
        if self.tight:
            self._move_earlier_to_host()

    def tighten(self) -> bool:
        """Returns whether the same pieces may fit now."""
        self.tight = True
        return self._move_earlier_to_host()

    def _move_earlier_to_host(self) -> bool:
        """Returns whether that freed anything. A view, as of DDP's buckets, would not."""
        movable = [
            key for key, grad in self._earlier.items() if not grad.is_cpu and grad._base is None
        ]
        for key in movable:
            self._earlier[key] = self._earlier[key].cpu()
        return bool(movable)

    def has_any(self, leaf: Tensor) -> bool:
        return leaf.grad is not None or id(leaf) in self._earlier

    def discard(self) -> None:
        for leaf in self._leaves.values():
            leaf.grad = None

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        grads = [leaf.grad for leaf in self._leaves.values() if leaf.grad is not None]
        if grads and factor != 1:
            torch._foreach_mul_([g._values() if g.is_sparse else g for g in grads], factor)

    def add_earlier(self) -> None:
        while self._earlier:
            key, earlier = self._earlier.popitem()
            leaf = self._leaves[key]
            earlier = earlier.to(leaf.device)
            if leaf.grad is None:
                leaf.grad = earlier
            elif earlier.is_sparse and not leaf.grad.is_sparse:
                leaf.grad.add_(earlier)
            else:
                leaf.grad = earlier.add_(leaf.grad)  # others may hold the earlier tensor
