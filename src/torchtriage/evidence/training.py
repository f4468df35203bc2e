"""Who runs the training loop."""

from dataclasses import dataclass

from torchtriage.evidence import Frame, Observation


@dataclass(frozen=True)
class TrainingLoop(Observation):
    """Seen from inside the process, at an update of the weights."""

    frames: tuple[Frame, ...]
    uses_batcher: bool
    uses_sampler: bool
