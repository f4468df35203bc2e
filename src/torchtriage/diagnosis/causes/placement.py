"""Tensors that meet on different devices, or in different types."""

from torchtriage.catalog.releases import Span
from torchtriage.diagnosis import disguises
from torchtriage.diagnosis.cause import AGAINST, DECISIVE, FAIR, Cause, Clue, Weighing
from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.signature import Signature

# Generated device checks came with https://github.com/pytorch/pytorch/pull/56872.
_DEVICES_UNCHECKED = Span(before=(1, 9))
# https://github.com/pytorch/pytorch/issues/42282
_LINEAR_UNCHECKED = Span((1, 5), (1, 7))

# The same sentence reports a wrong device and a wrong type; the names in it tell which.
_OPERANDS_DIFFER = Signature(
    """
    Input type * and weight type
    Input type * and bias type
    Expected object of type * but found type
    to have the same type as tensor for argument
    expected type * but got
    """,
    says="A layer's input and its weights have different types.",
    suspects={"device-mismatch": 10},
)
_TYPE_NAMES = (
    r"type[ (]+((?:torch\.|CUDA|CPU|MPS|c10::|struct )?[\w.:]+)\)? (?:and|but|does not equal) "
    r"(?:weight type |bias type |found type |got )?\(?([\w.:]+)"
)


def _on_different_devices(incident: Incident) -> bool:
    names = incident.says(_TYPE_NAMES)
    devices = (
        [("cuda" in name.lower(), "mps" in name.lower()) for name in names.groups()]
        if names
        else []
    )
    return len(set(devices)) > 1


class DeviceMismatch(Cause):
    """Tensors on different devices meet, or a CUDA tensor goes where only a CPU one may.

    `model.to(device)` moves parameters and buffers. It does not move tensors kept as plain
    attributes, layers kept in a plain list, or anything made inside `forward`. And `x.to(device)`
    returns a new tensor: it must be assigned.

    Before PyTorch 1.9 some operators did not check, and handed a CPU address to the card. The
    result was a cuBLAS error or an illegal memory access, with an Xid in the kernel log.
    """

    id = "device-mismatch"
    title = "tensors on different devices meet"
    check = "torchtriage rehearse {run}, which needs no GPU and shows each tensor's device."
    general_summary = (
        "A tensor left on the CPU, or on another card, may have reached a kernel unchecked."
    )
    general_fixes = (
        "Move every input with x = x.to(device), and create new tensors with device=x.device.",
        (
            "Keep layers in nn.ModuleList and constants in register_buffer, so that"
            " model.to(device) moves them."
        ),
    )
    signatures = (
        Signature(
            "Expected all tensors to be on the same device",
            says="An operation got tensors on different devices.",
            proves=True,
        ),
        Signature(
            """
            indices should be either on cpu or on the same device
            Expected object of backend * but got backend
            Expected object of device type * but got device type
            expected device * but got device
            expected backend * but got backend
            arguments are located on different GPUs
            to have the same device as tensor for argument
            is on CPU, but expected
            tensors are not at the same device
            module must have its parameters and buffers on device
            Input, output and indices must be on the current device
            Encountered different devices in metric
            Tensors of the same index must be on the same device
            device type for generator but found
            cannot be accessed from Triton (cpu tensor
            Cannot copy out of meta tensor
            is not on the expected device
            Found different devices
            found two different devices
            Unhandled FakeTensor Device Propagation
            doesn't match the device
            on a different device than
            Expected tensor to have * Backend, but got
            invalid combination of arguments * torch.cuda. * but expected
            All input tensors must be on the same device
            You can't train a model that has been loaded * on a different device
            weight is on the meta device
            """,
            says="An operation got tensors on different devices.",
        ),
        Signature(
            "Tensors must be CUDA and dense\nNo backend type associated with device type cpu",
            says="A tensor on the CPU was given to NCCL, which works only on cards.",
            fixes=("Move the tensor to this rank's card before the collective.",),
        ),
        Signature(
            """
            can't convert cuda * to numpy
            can't convert * device type tensor to numpy
            argument should be a 1D CPU int64 tensor
            cannot pin * only dense CPU tensors
            """,
            says="A tensor on the card was given to something that needs it on the CPU.",
            fixes=("Pass x.detach().cpu() here. Datasets should return CPU tensors.",),
        ),
        Signature(
            """
            same device
            different devices
            device mismatch
            must be a CUDA tensor
            must be CUDA tensor
            must be a CPU tensor
            must be on CUDA
            must be on the GPU
            should be on CUDA
            to be a CUDA tensor
            Expected * is_cuda() to be true
            Expected a cuda device, but got
            with arguments from the CPU backend
            not implemented on the CPU
            is on the meta device
            expected * to be on * device
            """,
            says="An operation got a tensor on the wrong device.",
            loose=True,
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        torch = incident.setup.torch
        if incident.is_(_OPERANDS_DIFFER):
            yield Clue(DECISIVE if _on_different_devices(incident) else 1 / DECISIVE)
        elif not incident.vague:
            return
        elif not torch.span.overlaps(_DEVICES_UNCHECKED):
            yield Clue(AGAINST)
        elif torch.span.within(_LINEAR_UNCHECKED) and incident.fails_in(r"linear|addmm"):
            yield Clue(FAIR, f"{torch} does not check this operation's devices", torch.quote)

    def summary(self, incident: Incident) -> str:
        device = r"\b(cuda:\d+|cpu|meta|mps:\d)\b"
        pair = incident.says(rf"{device}.{{1,60}}?(?!\1){device}")
        if pair and not incident.vague:
            return f"An operation got one tensor on {pair[1]} and another on {pair[2]}."
        if incident.is_(_OPERANDS_DIFFER) and (names := incident.says(_TYPE_NAMES)):
            return f"{names[1]} met {names[2]}: one is on the card and the other is not."
        return super().summary(incident)


class DtypeMismatch(Cause):
    """Tensors of different types meet, or an operation does not exist for a type.

    NumPy makes float64 where models use float32, and on Windows often int32 where losses and
    indices need int64. Under mixed precision the weights stay float32 and autocast converts
    the operands; `model.half()` together with a GradScaler is a mistake.
    """

    id = "dtype-mismatch"
    title = "tensor types do not match"
    check = "torchtriage rehearse {run}, which needs no GPU and shows each tensor's type."
    general_summary = "An input's type may differ from that of the layer's weights or state."
    general_fixes = (
        (
            "Convert inputs to the weights' type, usually with x.float(), and class labels and"
            " indices with .long()."
        ),
        "For half precision, keep the model in float32 and run it under torch.autocast.",
    )
    signatures = (
        _OPERANDS_DIFFER,
        Signature(
            """
            expected scalar type
            Expected object of scalar type
            Found dtype * but expected
            must have the same dtype
            to have the same dtype
            to have one of the following scalar types
            to have scalar type
            can't be cast to the desired output type
            source and destination dtypes match
            tensors used as indices must be
            Expected dtype int64 for index
            only supports boolean masks
            Got unsupported ScalarType
            can't convert np.ndarray of type
            only support fp16 and bf16
            Expected floating point type for target
            Only Tensors of floating point * can require gradients
            only applicable to index tensor
            are unsafe to autocast
            Must flatten tensors with uniform dtype
            Tensors of the same index must be on the same device and the same dtype
            """,
            says="An operation got a tensor of a type that it cannot use.",
        ),
        Signature(
            """
            not implemented for Int
            not implemented for Long
            not implemented for Short
            not implemented for Byte
            not implemented for Char
            not implemented for Bool
            not implemented for Float
            not implemented for Double
            not implemented for Complex
            not implemented for UInt
            """,
            says="This operation does not exist for the type of tensor that it got.",
        ),
        Signature(
            "not implemented for Half\nnot implemented for BFloat16",
            says="This operation has no half-precision version on this device.",
            fixes=(
                (
                    "Run this operation on x.float(), or upgrade PyTorch. If the message names a"
                    " CPU kernel, move the model to the card."
                ),
            ),
            suspects={"known-bug": 1, "device-mismatch": 1},
        ),
        Signature(
            "Attempting to unscale FP16 gradients",
            says="A GradScaler met parameters that are themselves float16.",
            fixes=(
                (
                    "Keep trainable parameters in float32 (no .half() or torch_dtype=float16 for"
                    " them); autocast does the rest."
                ),
            ),
        ),
        Signature(
            """
            dtype mismatch
            same dtype
            same type
            expected * dtype * got
            expected * dtype * found
            invalid dtype
            unsupported dtype
            dtype * must be
            dtype * should match
            dtype * not supported
            must have dtype
            must be a floating point
            expected a floating point
            with a bool tensor
            to be a boolean tensor
            Promotion for * is not supported
            on a bool tensor
            only supports floating
            Expected both inputs to be * tensors but got
            RuntimeError: * dtype
            """,
            says="An operation got a tensor of a type that it cannot use.",
            loose=True,
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if incident.is_(_OPERANDS_DIFFER) and _on_different_devices(incident):
            yield Clue(AGAINST)
        elif incident.is_(disguises.CUDNN_BAD_PARAM) and incident.fails_in(r"rnn|lstm|gru"):
            yield Clue(FAIR)

    def summary(self, incident: Incident) -> str:
        if found := incident.says(
            r"expected (?:object of )?scalar type (\w+) but (?:found|got scalar type) (\w+)"
        ):
            return f"An operation needed {found[1]} tensors and got {found[2]}."
        if found := incident.says(r"\"(\w+)\" not implemented for '(\w+)'"):
            return f"The kernel {found[1]} does not exist for {found[2]} tensors."
        if incident.is_(_OPERANDS_DIFFER) and (names := incident.says(_TYPE_NAMES)):
            return f"A layer got {names[1]} and {names[2]} together."
        return super().summary(incident)


CAUSES = (DeviceMismatch(), DtypeMismatch())
