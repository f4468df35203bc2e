"""Tensors of the right shape that hold a wrong value."""

from torchtriage.diagnosis import disguises
from torchtriage.diagnosis.cause import DECISIVE, FAIR, STRONG, Cause, Clue, Weighing
from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.signature import Role, Signature

_LOOK_UP = (  # an embedding usually feeds the RNN
    r"embed|nll_loss|cross_entropy|gather|scatter|index_select|one_hot|lstm|rnn|gru"
)
_LABEL_FIXES = (
    (
        "Print labels.min() and labels.max(): each must be from 0 to the number of outputs less 1,"
        " or equal ignore_index (-100)."
    ),
    (
        "Renumber labels that start at 1, set ignore_index=255 for masks that use it, or give the"
        " last layer more outputs."
    ),
)
_EMBEDDING_FIXES = (
    (
        "Check that input_ids.max() is below the embedding's num_embeddings. After adding tokens,"
        " call model.resize_token_embeddings(len(tokenizer))."
    ),
    (
        "Check that no sequence is longer than the model's position table; truncate those that are."
        " (Truncation changes results.)"
    ),
)
_NAN_FIXES = (
    (
        "Find the first NaN with torch.autograd.set_detect_anomaly(True), and check the inputs with"
        " torch.isfinite."
    ),
    (
        "Lower the learning rate, clip gradients, use bfloat16 for float16, and guard log, sqrt and"
        " division. (These change results.)"
    ),
)

NAN_LOSS = Signature(
    says="The loss became NaN or infinite, and never recovered.",
    role=Role.HINT,
    serious_warning=True,
)


class IndexOutOfRange(Cause):
    """A label, a token id, a position or an index lies outside the table that it selects from.

    On the GPU this trips an assertion inside a kernel. The assertion's text goes to the terminal,
    which notebooks do not show, and from then on every CUDA call fails. So the traceback points at
    some later call: "device-side assert triggered", or a cuBLAS or cuDNN error.

    The process cannot recover: restart it, or the notebook's kernel. On the CPU the same mistake
    raises a plain IndexError at the guilty line.
    """

    id = "index-out-of-range"
    title = "a label, token id or index is out of range"
    check = (
        "torchtriage run --trace {run}, which stops at the guilty line; without a GPU, "
        "torchtriage rehearse --all-batches {run}."
    )
    general_summary = "An earlier kernel may have met a label, token id or index outside its table."
    general_fixes = (_LABEL_FIXES[0], *_EMBEDDING_FIXES)
    signatures = (
        Signature(
            """
            t >= 0 && t < n_classes
            cur_target >= 0 && cur_target <
            Assertion * < n_classes
            """,
            says=(
                "A class label is negative, or not below the number of classes that the model"
                " outputs."
            ),
            fixes=_LABEL_FIXES,
            role=Role.PROOF,
            proves=True,
            late=True,
        ),
        Signature(
            "srcIndex < srcSelectDimSize",
            says=(
                "A look-up, usually of a token id or a position in an embedding, went past the end"
                " of its table."
            ),
            fixes=_EMBEDDING_FIXES,
            role=Role.PROOF,
            proves=True,
            late=True,
        ),
        Signature(
            """
            Assertion * index out of bounds
            Assertion * out of bounds
            Assertion * out of range
            dstIndex < dstAddDimSize
            dstIndex < dstCopyDimSize
            indexValue >= 0 && indexValue <
            idx_dim >= 0 && idx_dim <
            index >= -sizes[i] && index < sizes[i]
            ind >= 0 && ind < ind_dim_size
            Assertion * input[emb] * numRows
            """,
            says="An index used in a gather, a scatter or a subscript lies outside the tensor.",
            fixes=(
                "Compare index.min() and index.max() with the size of the indexed dimension.",
                (
                    "If the index is a token id or a position, check the tokenizer against the "
                    "embedding, and the sequence length against the model's limit."
                ),
            ),
            suspects={"bad-value": 0.4},
            role=Role.PROOF,
            late=True,
        ),
        Signature(
            """
            IndexError: Target * is out of bounds
            Class values must be smaller than num_classes
            Class values must be non-negative
            """,
            says="A class label is outside the classes that the model outputs.",
            fixes=_LABEL_FIXES,
        ),
        Signature(
            "index out of range in self\nindex out of range: Tried to access index",
            says="A token id or a position is past the end of its embedding table.",
            fixes=_EMBEDDING_FIXES,
        ),
        Signature(
            """
            is out of bounds for dimension
            out of range for tensor of size
            RuntimeError: * index out of range
            RuntimeError: * out of bounds
            Invalid index in
            Found indices in * larger than
            """,
            says="An index lies outside the tensor that it selects from.",
            fixes=("Compare index.min() and index.max() with the size of the indexed dimension.",),
            loose=True,
        ),
        Signature(
            "Token indices sequence length is longer than\nwill exceed the model's predefined"
            " maximum length",
            role=Role.HINT,
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if incident.vague and incident.fails_in(_LOOK_UP):
            yield Clue(FAIR)

    def summary(self, incident: Incident) -> str:
        if label := incident.says(r"Target (-?\d+) is out of bounds"):
            return f"The class label {label[1]} is outside the classes that the model outputs."
        if found := incident.says(
            r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)"
        ):
            return f"The index {found[1]} was used on a dimension of size {found[2]}."
        return super().summary(incident)


class BadValue(Cause):
    """A tensor holds NaN, infinity, or a value outside what an operation accepts.

    Binary cross-entropy needs inputs from 0 to 1, and sampling needs finite probabilities that are
    not negative. NaN fails both tests, so their assertions usually mean that training had diverged
    some steps earlier, or that float16 overflowed.
    """

    id = "bad-value"
    title = "a tensor holds NaN, infinity or a value out of its domain"
    check = (
        "Assert torch.isfinite(x).all() on the inputs and outputs of each step, to find the first"
        " bad one."
    )
    general_summary = "A NaN, or a value outside an operation's domain, may have reached a kernel."
    general_fixes = _NAN_FIXES
    signatures = (
        NAN_LOSS,
        Signature(
            "setting loss scale to: 0.0\nreducing loss scale to 0.0",
            says="The loss scale has collapsed: every step overflows, so training has diverged.",
            role=Role.HINT,
            serious_warning=True,
        ),
        Signature(
            """
            input_val >= zero && input_val <= one
            target_val >= zero && target_val <= one
            input >= 0. && * input <= 1.
            elements of input should be between 0 and 1
            elements of target should be between 0 and 1
            """,
            says="Binary cross-entropy got a value that is NaN or outside 0 to 1.",
            fixes=(
                "Use BCEWithLogitsLoss on the raw outputs, and scale the targets to 0..1.",
                "If a sigmoid is already there, the value is NaN. " + _NAN_FIXES[0],
            ),
            role=Role.PROOF,
            late=True,
        ),
        Signature(
            """
            probability tensor contains either
            invalid multinomial distribution
            Assertion * !isinf(
            Assertion * !isnan(
            Assertion * sum > accZero
            Assertion * val >= zero
            Assertion * THCNumerics * ge(val, zero)
            Assertion * 0 <= p * <= 1
            """,
            says="Sampling got probabilities that are NaN, infinite or negative.",
            fixes=(
                (
                    "Check the logits with torch.isfinite. float16 overflows above 65,504: try"
                    " bfloat16, and a temperature above 0."
                ),
                _NAN_FIXES[1],
            ),
            role=Role.PROOF,
        ),
        Signature(
            """
            returned nan values in its
            to satisfy the constraint * invalid values
            The parameter * has invalid values
            to be within the support
            The value argument must be within the support
            is non-finite, so it cannot be clipped
            Loss is nan, stopping
            Loss is inf, stopping
            non-finite loss, ending
            loss became infinite or NaN
            Training has diverged
            Loss is diverging
            loss is probably exploding
            Minimum loss scale reached
            Current loss scale already at minimum
            Input contains NaN
            contains invalid numeric entries
            cost matrix is infeasible
            cannot convert float NaN to integer
            cannot convert float infinity to integer
            probabilities contain NaN
            contained non-finite values
            must not contain infs or NaNs
            A tensor with all NaNs
            normal expects * std >= 0
            AssertionError * boxes1[:, 2:] >= boxes1[:, :2]
            Loss is NaN or Inf
            nan or inf found in loss
            """,
            says="A tensor held NaN or infinity, which usually means that training had diverged.",
        ),
        Signature(
            """
            is not positive-definite
            is not positive definite
            matrix is singular
            is zero, singular U
            input matrix is ill-conditioned
            boxes should have positive height and width
            without overflow
            """,
            says="An operation got a value outside its domain.",
            fixes=(
                (
                    "Check the operands at this line for NaN, and for values that the message rules"
                    " out."
                ),
            ),
        ),
        Signature(
            """
            is nan
            are nan
            nan loss
            nan detected
            nan in
            nans in
            nan or inf
            nan/inf
            inf or nan
            inf/nan
            nan value
            found nan
            got nan
            contains nan
            encountered nan
            not finite
            non-finite
            FloatingPointError
            """,
            says="A check in the program found NaN or infinity.",
            loose=True,
        ),
        Signature(
            "NaN or Inf found in input tensor\nError detected in * Traceback of forward",
            role=Role.HINT,
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if incident.is_(disguises.DEVICE_ASSERT):
            if incident.fails_in(r"binary_cross_entropy|bce|multinomial|bernoulli|\bsample\b"):
                yield Clue(DECISIVE)
            elif incident.passes_through(r"\.py (\w+\.)?_?sample "):
                yield Clue(STRONG)

    def summary(self, incident: Incident) -> str:
        if function := incident.says(r"Function '(\w+)' returned nan"):
            return f"The first NaN gradient came out of {function[1]}."
        return super().summary(incident)


CAUSES = (IndexOutOfRange(), BadValue())
