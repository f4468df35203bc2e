"""Faults in how the program uses autograd, processes and CUDA code of its own."""

import re

from torchtriage.diagnosis import stack
from torchtriage.diagnosis.cause import DECISIVE, STRONG, Cause, Clue, Weighing
from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.signature import Role, Signature

_INITIALIZATION_ERROR = Signature(
    """
    CUDA error: initialization error
    cuda runtime error * initialization error
    CUDA * error initialization error
    Error 3: initialization error
    CUDA error (3): initialization error
    CUDA_ERROR_NOT_INITIALIZED
    """,
    says="CUDA would not start in this process, as happens in a child forked after CUDA was used.",
    suspects={"driver-broken": 2.5},
    role=Role.VAGUE,
)
_EXTENSION_CALL = re.compile(
    r"(?<!torch\.)(?<![\w])(_c|_ext|ext_module|_backend|\w+_(cuda|ext|gpu|kernels?))\.\w+\("
    r"|\b(triton|flash_attn|xformers|bitsandbytes|apex|spconv|cumm|mmcv/ops|deepspeed/ops|cupy|numba"
    r"|tinycudann|torch_(scatter|sparse|cluster)|minkowski\w*|pytorch3d|\w*rasteriz\w*|mamba_ssm"
    r"|causal_conv1d|transformer_engine|pointnet2\w*|pointops|liger_kernel|flashinfer|_custom_ops)\b"
)
_FOREIGN_KERNEL_FILE = re.compile(r"[\w/.-]{1,200}\.cuh?\b")


class AutogradMisuse(Cause):
    """The program asks autograd for something that it cannot do.

    The usual ways: a tensor that backward needs is changed in place (`+=`, `inplace=True`, an
    optimizer step between two backward passes); a graph is used twice; the loss is cut off from the
    parameters; or DistributedDataParallel waits for the gradient of a parameter that this step
    never used.
    """

    id = "autograd-misuse"
    title = "autograd was used in a way that it cannot follow"
    check = "Run one step under torch.autograd.set_detect_anomaly(True): it names the forward line."
    general_summary = "Autograd could not compute this gradient."
    general_fixes = (check,)
    signatures = (
        Signature(
            """
            has been modified by an inplace operation
            is being used in an in-place operation
            is a view and is being modified inplace
            is a view and its base * modified inplace
            leaf variable has been moved into the graph interior
            """,
            says="A tensor that the backward pass needs was changed in place.",
            fixes=(
                (
                    "Write x = x + y for x += y, set inplace=False, or .clone() before writing."
                    " With two losses, call both backward() before any optimizer.step()."
                ),
                check,
            ),
            proves=True,
        ),
        Signature(
            "backward through the graph a second time",
            says="backward() reached a graph that an earlier backward() had already freed.",
            fixes=(
                (
                    "Detach whatever is carried between steps (hidden = hidden.detach()), or add"
                    " the losses and call backward() once. retain_graph=True usually only turns"
                    " this into a leak."
                ),
            ),
            proves=True,
        ),
        Signature(
            """
            does not require grad and does not have a grad_fn
            does not require grad * grad_fn
            appears to not have been used in the graph
            differentiated Tensors does not require grad
            No inf checks were recorded
            none of output has requires_grad=True
            Inference tensors cannot be saved for backward
            Inplace update to inference tensor
            """,
            says="The loss is not connected to any parameter that takes a gradient.",
            fixes=(
                (
                    "Look for .detach(), .item(), argmax, torch.tensor(...) or no_grad between the"
                    " model and the loss. With checkpointing on a frozen model, pass"
                    " use_reentrant=False."
                ),
            ),
        ),
        Signature(
            "Expected to have finished reduction in the prior iteration",
            says=(
                "DistributedDataParallel waited for gradients of parameters that the last step did"
                " not use."
            ),
            fixes=(
                (
                    "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL to list them, then freeze or remove"
                    " them; or pass find_unused_parameters=True (slower, same results)."
                ),
            ),
        ),
        Signature(
            """
            has parameters that were not used in producing the loss
            Expected to mark a variable ready only once
            has been marked as ready twice
            Your training graph has changed in this iteration
            """,
            says="DistributedDataParallel did not get exactly one gradient for each parameter.",
            fixes=(
                (
                    "For unused parameters, pass find_unused_parameters=True. For ones used twice"
                    " under checkpointing, pass use_reentrant=False."
                ),
            ),
        ),
        Signature(
            "RNN backward can only be called in training mode",
            says="A cuDNN RNN ran its forward pass in eval mode, so it kept nothing for backward.",
            fixes=(
                (
                    "Call model.train() before the forward pass; check that evaluation code"
                    " switches back."
                ),
            ),
            proves=True,
        ),
        Signature(
            """
            grad can be implicitly created only for scalar outputs
            Can't call numpy() on * that requires grad
            (graph leaves) support the deepcopy protocol
            can't optimize a non-leaf Tensor
            you can only change requires_grad flags of leaf
            Recomputed values for the following tensors have different metadata
            A different number of tensors was saved during the original forward
            Checkpointing is not compatible with .grad()
            returned an incorrect number of gradients
            returned an invalid gradient at index
            derivative for * is not implemented
            Double backwards is not supported
            unscale_() has already been called
            """,
            says="Autograd refused this use of a tensor or of its graph.",
            fixes=(
                (
                    "Reduce the loss to one number before backward(), and .detach() tensors that"
                    " leave the graph."
                ),
            ),
        ),
    )


class ForkAfterCuda(Cause):
    """A process that had already started CUDA was forked, and the child used CUDA too.

    A CUDA context does not survive `fork`. On Linux, DataLoader workers and `multiprocessing`
    fork by default, and so do notebook launchers. Moving a tensor to the card starts CUDA, and so
    can a library's import.
    """

    id = "fork-after-cuda"
    title = "CUDA was started before a fork"
    check = (
        "Run with num_workers=0, or with the 'spawn' start method: the error goes if this is it."
    )
    general_summary = "A forked child may have used CUDA after its parent had started it."
    general_fixes = (
        "Keep the Dataset and collate_fn on the CPU, and move each batch in the training loop.",
        (
            "Or start children with multiprocessing_context='spawn', or set_start_method('spawn')."
            " In a notebook, restart the kernel and touch CUDA only inside the launched function."
        ),
    )
    signatures = (
        Signature(
            "Cannot re-initialize CUDA in forked subprocess",
            says="A forked child used CUDA after its parent had started it.",
            proves=True,
        ),
        Signature(
            """
            CUDA has been initialized before * fork
            can't create new processes if CUDA is already initialized
            CUDA initialized before forking
            CUDA was initialized before
            To launch a multi-GPU training from your notebook
            """,
            says="CUDA was already started in the process that the launcher needs to fork.",
        ),
        _INITIALIZATION_ERROR,
    )

    def weigh(self, incident: Incident) -> Weighing:
        if incident.is_(_INITIALIZATION_ERROR) and incident.passes_through(
            r"multiprocessing|_worker_loop"
        ):
            yield Clue(STRONG)


class CustomKernel(Cause):
    """CUDA code from outside PyTorch failed: an extension, a Triton kernel, or your own.

    Such kernels rarely check their inputs. They assume contiguous tensors on the current card, one
    type, indices in range, and sizes that are neither tiny nor huge. They also break when built
    against another PyTorch than the one installed.
    """

    id = "custom-kernel"
    title = "a CUDA extension's kernel failed"
    check = "torchtriage run --trace {run}, which stops at the kernel that fails."
    general_summary = (
        "If the job uses a CUDA extension or Triton, one of its kernels may have gone out of"
        " bounds."
    )
    general_fixes = (
        (
            "Check what goes into the extension: contiguous, finite, on the current card "
            "(torch.cuda.set_device), and of sizes that it supports."
        ),
        (
            "Rebuild or update it for this PyTorch, or switch to its plain PyTorch fallback. "
            "compute-sanitizer names the bad access."
        ),
    )
    signatures = (
        Signature(
            """
            PassManager::run failed
            triton.compiler.errors.CompilationError
            """,
            says="A Triton kernel could not be built or launched for this card.",
            fixes=(
                (
                    "Update the package that ships the kernel, or lower its block sizes and"
                    " num_stages."
                ),
            ),
            suspects={"unsupported-gpu": 6, "library-conflict": 2},
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if (
            not Role.VAGUE <= incident.root.role <= Role.UNKNOWN
            and not incident.root.signature.signal
        ):
            return
        if self._extension(incident):
            yield Clue(DECISIVE / 2, introduces=incident.root.signature.late)

    def summary(self, incident: Incident) -> str:
        if incident.vague and (name := self._extension(incident)):
            return f"The error came from {name}, which is not PyTorch's own code."
        return super().summary(incident)

    def _extension(self, incident: Incident) -> str:
        for file in _FOREIGN_KERNEL_FILE.findall(incident.root.message.text):
            if not re.search(r"aten|THC|c10|torch/(lib|csrc)|^[A-Z]\w+\.cu|nccl", file):
                return str(file.rsplit("/", 1)[-1])
        if incident.says(r"Triton Error|CUDA kernel failed|CUDA ERROR\] in"):
            return "a third-party kernel"
        call = _EXTENSION_CALL.search(stack.operation(incident.frames))
        return call[0].rstrip("(") if call else ""


CAUSES = (AutogradMisuse(), ForkAfterCuda(), CustomKernel())
