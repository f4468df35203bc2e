"""Keeps one call's gradients apart from earlier ones, so that a failed try can be thrown away."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def leaves_behind(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward pass from here would write, the model's or not."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        edges = node.next_functions
        if not edges and hasattr(node, "variable"):
            yield node.variable
        for following, _ in edges:
            if following not in seen:
                seen.add(following)
                nodes.append(following)  # type: ignore[arg-type]


class Gradients:
    """While this is in use, `.grad` holds only what the present try has added."""

    def __init__(self, spare_the_card: bool) -> None:
        self._spare_the_card = spare_the_card
        self._leaves: dict[int, Tensor] = {}
        self._earlier: dict[int, Tensor] = {}

    def watch(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._leaves:
                self._leaves[id(leaf)] = leaf
                if leaf.grad is not None:
                    self._earlier[id(leaf)], leaf.grad = leaf.grad, None
        if self._spare_the_card:
            self.move_earlier_to_host()

    def move_earlier_to_host(self) -> bool:
        """Returns whether that freed anything. A view, as of DDP's buckets, would not."""
        self._spare_the_card = True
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
            torch._foreach_mul_(grads, factor)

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
