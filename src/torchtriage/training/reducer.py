"""Drives DDP's reducer by hand. Everything that depends on DDP's private parts is here.

DDP reduces from inside a backward pass, and one that fails half-way leaves the other ranks waiting
for its remaining buckets. So the pieces run with the reducer off, and it is run afterwards. Going
through it, and not around it, keeps communication hooks and bucket views working.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class Reducer:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = ddp  # its stubs lack what is private
        self.parameters: list[Tensor]
        self.parameters, self._sparse = ddp._build_params_for_reducer()
        wrapped = ddp._get_ddp_logging_data().get("num_parameter_tensors")  # none in a rehearsal
        if wrapped and wrapped != len(self.parameters):
            raise ValueError(
                "Parameters were frozen or unfrozen after DistributedDataParallel wrapped the "
                "model. Do that before wrapping it."
            )

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """Inside, the model's forward and backward passes do not talk to other ranks."""
        ddp = self._ddp
        if ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued:
            self._show_the_static_graph()
        ddp.reducer._rebuild_buckets()  # a collective, once, that the next forward would start
        ddp.require_forward_param_sync = False
        with ddp.no_sync():
            yield

    def reduce(self, used: Sequence[bool]) -> None:
        """Averages `.grad` over the ranks. `used` says which parameters have one on any rank."""
        ddp = self._ddp
        if not ddp.require_backward_grad_sync:  # the caller's own no_sync()
            return
        # What DDP would do before the next forward pass.
        ddp.require_forward_param_sync = True
        if ddp.will_sync_module_buffers():
            ddp._sync_buffers()
        self._run(lambda: None)
        for parameter, is_used in zip(self.parameters, used, strict=True):
            if not is_used:
                parameter.grad = None

    def _show_the_static_graph(self) -> None:
        """It counts each parameter's gradients in its first pass, so that must be one of ours."""
        grads = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        self._run(self._ddp.reducer._delay_all_reduce)
        self._ddp._static_graph_delay_allreduce_enqueued = True
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad

    @torch.enable_grad()
    def _run(self, finish: Callable[[], None]) -> None:
        ddp, reducer = self._ddp, self._ddp.reducer
        for parameter, sparse in zip(self.parameters, self._sparse, strict=True):
            if parameter.grad is None:
                parameter.grad = _zeros_like(parameter, sparse)
        # A reducer that searches for unused parameters reports those by itself.
        searches = ddp.find_unused_parameters and not ddp.static_graph
        ready = [i for i, p in enumerate(self.parameters) if p.requires_grad or not searches]
        outputs = [self.parameters[i].view_as(self.parameters[i]) for i in ready if searches]
        reducer.prepare_for_forward()
        reducer.prepare_for_backward(outputs)

        def report_ready(_: Tensor) -> None:
            for index in reversed(ready):
                reducer._autograd_hook(index)
            finish()

        # The reducer finishes in a callback of the autograd engine, so that has to be running.
        trigger = torch.zeros((), device="cpu", requires_grad=True)
        trigger.register_hook(report_ready)
        trigger.backward()


def _zeros_like(parameter: Tensor, sparse: bool) -> Tensor:
    if not sparse:
        return torch.zeros_like(parameter)
    rows = parameter.new_zeros((1, 0), dtype=torch.long)
    values = parameter.new_zeros((0, *parameter.shape[1:]))
    return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)
