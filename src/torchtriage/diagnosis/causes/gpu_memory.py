"""Four ways for a card to be full. They share their messages; the figures tell them apart."""

from torchtriage.catalog.faults import out_of_memory_wordings
from torchtriage.diagnosis.budget import USUAL_OVERHEAD_BYTES, Budget, growing_series, size
from torchtriage.diagnosis.cause import (
    AGAINST,
    DECISIVE,
    FAIR,
    STRONG,
    STRONGLY_AGAINST,
    Cause,
    Clue,
    RuledOut,
    Weighing,
)
from torchtriage.diagnosis.incident import Incident, how_far
from torchtriage.diagnosis.signature import Role, Signature
from torchtriage.diagnosis.stack import Phase
from torchtriage.evidence import GIB, MIB, CardHolder, CardReading, MemorySample, Topic

# Shares of the card. Under the first, memory held by others or left in the cache is ordinary;
# over the second, it matters more than the job's own size.
_NOTICEABLE = 0.08
_LARGE = 0.2
_LARGE_CACHE = 0.15  # lower, since a setting wins this memory back at no cost

ALLOCATOR_FULL = Signature(
    out_of_memory_wordings("allocator"),
    suspects={"memory-held-elsewhere": 1.5, "memory-fragmentation": 1, "memory-leak": 1.2},
    serious_warning=True,
)
# PyTorch turns a failed tensor allocation into the message above. So this one comes from
# starting CUDA, loading a kernel or pinning, on a card that was often full from the start.
RUNTIME_FULL = Signature(
    out_of_memory_wordings("runtime"),
    suspects={"memory-held-elsewhere": 8, "memory-leak": 1.8, "host-memory": 1.5},
)
LIBRARY_FULL = Signature(
    out_of_memory_wordings("library"),
    says="A CUDA library found no room for its workspace: the card was full.",
    suspects={"memory-held-elsewhere": 2.5, "memory-fragmentation": 1},
)
# The allocator prints this for each failed attempt, then frees its cache and tries again.
_RETRY = Signature(out_of_memory_wordings("retry"), role=Role.HINT)
_UNSAID_MEMORY = Signature("Error: out of memory", suspects={"host-memory": 4}, loose=True)
_GRADIENTS_LEFT_ON = Signature("volatile was removed and now has no effect", role=Role.HINT)


def refused_with_room(budget: Budget) -> bool:
    """The card reported ample free memory, and no cap explains the refusal."""
    return budget.free > 1.1 * budget.requested + 64 * MIB and budget.figures.allowed is None


def _watched_peak(incident: Incident) -> CardReading | None:
    """The fullest reading of an nvidia-smi series that saw the job running."""
    used = {reading.used_bytes for reading in incident.readings}
    if len(used) < 3:
        return None
    return max(incident.readings, key=lambda reading: reading.used_bytes)


def _in_use(reading: CardReading) -> str:
    return f"{reading.used_bytes // MIB:,} of {reading.capacity_bytes // MIB:,} MiB"


def _card_had_room(incident: Incident) -> Weighing:
    peak = _watched_peak(incident)
    if peak and incident.vague and 2 * peak.used_bytes < peak.capacity_bytes:
        yield RuledOut(f"at most {_in_use(peak)} were in use while nvidia-smi watched")


class OutOfMemory(Cause):
    """The job's weights, gradients, optimizer state and activations need more than the card has.

    PyTorch's allocator says so plainly. cuDNN, cuBLAS and NCCL allocate for themselves, and say it
    in other words: "Unable to find a valid cuDNN algorithm", CUBLAS_STATUS_ALLOC_FAILED,
    "Failed to CUDA calloc".

    Activations grow with the batch and the input size. Weights, gradients and optimizer state do
    not, so a failure while loading or in the optimizer's step is not cured by a smaller batch.
    `torch.cuda.empty_cache()` does not help: the allocator empties its cache before it gives up.
    Where a smaller batch would help, `torchtriage.MicroBatcher` keeps the batch and splits it.
    """

    id = "out-of-memory"
    title = "the job needs more memory than the card has"
    check = "torchtriage run {run}, which records how full the card gets, and with what."
    general_summary = "The card was too full for the workspace that this operation needs."
    signatures = (ALLOCATOR_FULL, RUNTIME_FULL, LIBRARY_FULL, _RETRY, _UNSAID_MEMORY)

    def weigh(self, incident: Incident) -> Weighing:
        yield from _card_had_room(incident)
        if budget := incident.budget:
            share = budget.needed / budget.capacity
            if share < 0.5 and max(budget.foreign, budget.cached) > _LARGE * budget.capacity:
                yield RuledOut(
                    f"the job's tensors, with this request, come to {size(budget.needed)}: "
                    f"{share:.0%} of the card"
                )
        elif incident.phase is Phase.START:
            yield Clue(STRONGLY_AGAINST)
        peak = _watched_peak(incident)
        if peak and peak.used_bytes > 0.9 * peak.capacity_bytes:
            yield Clue(STRONG, f"the card filled up: {_in_use(peak)}", peak.quote)

    def summary(self, incident: Incident) -> str:
        when = f" {incident.phase.value}" if incident.phase else ""
        budget, figures = incident.budget, incident.root.message.memory
        if budget and budget.requested > budget.capacity:
            return (
                f"One request{when} was for {size(budget.requested)}, more than the whole "
                f"{size(budget.capacity)} card."
            )
        if budget:
            allowed = budget.figures.allowed
            room = f"the {size(allowed)} it was allowed" if allowed else size(budget.capacity)
            return (
                f"The job's tensors held {size(budget.allocated)} of {room} when it asked for "
                f"{size(budget.requested)} more{when}."
            )
        if figures and figures.requested:
            return f"The card had no room for another {size(figures.requested)}{when}."
        if incident.is_(ALLOCATOR_FULL, RUNTIME_FULL):
            return f"The card ran out of memory{when}."
        return super().summary(incident)

    def fixes(self, incident: Incident) -> list[str]:
        budget = incident.budget
        fixes = []
        if budget and budget.figures.allowed and budget.free > budget.requested:
            fixes.append(f"Raise set_per_process_memory_fraction: {size(budget.free)} were free.")
        if budget and budget.requested > budget.capacity:
            fixes.append(
                "Print the shapes at this line: one tensor this large is usually an unintended "
                "broadcast, or a very long sequence or large image. Process it in pieces."
            )
        if incident.phase is Phase.LOADING:
            return [
                *fixes,
                (
                    "Load checkpoints with map_location='cpu', so that the card never holds two"
                    " copies."
                ),
                (
                    "Load the weights in bfloat16 or quantised, or spread them over several cards. "
                    "A smaller batch will not help here. (Lower precision changes results.)"
                ),
            ]
        if incident.phase is Phase.OPTIMIZER:
            return [
                *fixes,
                (
                    "Adam keeps two more copies of the weights, whatever the batch. Pass"
                    " foreach=False to spare its temporary copy, or shard the state with FSDP or"
                    " ZeRO."
                ),
                (
                    "Or train fewer parameters (LoRA), or use an 8-bit optimizer. (Both change"
                    " results.)"
                ),
            ]
        if incident.phase is Phase.EVALUATION:
            fixes.append("Evaluate under torch.no_grad(), and move kept outputs to the CPU.")
        return [
            *fixes,
            _smaller_batch(incident),
            (
                "Use activation checkpointing (same results, slower), or torch.autocast (results "
                "change slightly)."
            ),
        ]


def _smaller_batch(incident: Incident) -> str:
    stated = incident.evidence.fact(Topic.BATCH_SIZE)
    batch = int(stated.value) if stated else 0
    if batch == 1:
        return "The batch is already 1: use shorter or smaller inputs. (This changes results.)"
    halve = f"Use a batch of {batch // 2}, not {batch}," if batch else "Halve the batch"
    return (
        f"{halve} and accumulate gradients over twice as many steps. Results stay the same, "
        "except with batch norm."
    )


class MemoryHeldElsewhere(Cause):
    """Something other than this job's tensors holds the card's memory.

    It may be another user's job, a run that was suspended with Ctrl-Z, a notebook kernel or IDE
    console that is still alive, or the desktop. It may also be TensorFlow or JAX in the same
    process: by default they take most of the card as soon as they touch it.

    The sign is a gap in the figures: capacity, less what is free, less what PyTorch has reserved.
    Up to about 1 GiB of that gap is the CUDA context, and is normal.
    """

    id = "memory-held-elsewhere"
    title = "something else is holding the card's memory"
    check = "torchtriage run {run}, which records who else holds the card."
    general_summary = "The card may have been nearly full before this job had put much on it."
    signatures = (
        Signature(
            "Free memory on device * on startup is less than\nmemory capacity is unbalanced",
            says="Much of the card was already in use when the job started.",
        ),
        Signature(
            "Created device /job:localhost\nCreated TensorFlow device\nXLA backend allocating",
            role=Role.HINT,
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        yield from _card_had_room(incident)
        if budget := incident.budget:
            yield from self._weigh_figures(incident, budget)
        elif incident.readings and not _watched_peak(incident):
            reading = incident.readings[0]
            if 2 * reading.used_bytes > reading.capacity_bytes:
                yield Clue(STRONG, f"{_in_use(reading)} were already in use", reading.quote)
            elif reading.used_bytes < _NOTICEABLE * reading.capacity_bytes:
                yield Clue(STRONGLY_AGAINST)
        elif incident.is_(RUNTIME_FULL) and incident.phase in (Phase.START, Phase.LOADING):
            yield Clue(FAIR)
        elif incident.phase in (Phase.BACKWARD, Phase.OPTIMIZER) or incident.long_run:
            yield Clue(AGAINST)

    def _weigh_figures(self, incident: Incident, budget: Budget) -> Weighing:
        share = budget.foreign / budget.capacity
        if share < _NOTICEABLE / 2:
            yield RuledOut(f"only {size(budget.outside)} of the card was in use outside PyTorch")
        elif budget.needed > budget.capacity - USUAL_OVERHEAD_BYTES / 2:
            yield Clue(AGAINST)  # the job would have failed on an empty card too
        elif share >= _NOTICEABLE:
            notebook = incident.evidence.fact(Topic.NOTEBOOK)
            note = (
                f"{notebook.value} keeps earlier runs, and their memory, alive" if notebook else ""
            )
            yield Clue(
                DECISIVE if share >= _LARGE else FAIR, note, notebook.quote if notebook else None
            )

    def summary(self, incident: Incident) -> str:
        if not (budget := incident.budget):
            return super().summary(incident)
        holders = " and ".join(f"{pid} ({size(used)})" for pid, used in budget.other_processes[:2])
        return (
            f"{size(budget.outside)} of the {size(budget.capacity)} card was held outside PyTorch, "
            f"which had reserved {size(budget.reserved)}"
            + (f"; see process {holders}." if holders else ".")
        )

    def fixes(self, incident: Incident) -> list[str]:
        budget = incident.budget
        own = budget.figures.this_process if budget else None
        frameworks = (
            "If the script also uses TensorFlow or JAX, set TF_FORCE_GPU_ALLOW_GROWTH=true and "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false."
        )
        if budget and own and 2 * (own - budget.reserved) > budget.outside:
            inside = f"{size(own - budget.reserved)} is held by another library in this process."
            return [f"{inside} {frameworks}"]
        fixes = []
        if incident.evidence.fact(Topic.NOTEBOOK):
            fixes.append("Shut down the other kernels and consoles, and restart this one.")
        holders = sorted(incident.evidence.all(CardHolder), key=lambda holder: -holder.used_bytes)
        pids = [pid for pid, _ in budget.other_processes] if budget else []
        pids += [holder.pid for holder in holders]
        holder = f"process {pids[0]}" if pids else "the process that nvidia-smi shows on the card"
        fixes.append(
            f"End {holder} if it is a leftover of yours; otherwise choose a free card with "
            "CUDA_VISIBLE_DEVICES."
        )
        if incident.passes_through(r"serialization\.py"):
            fixes.append(
                "torch.load returns tensors to the card they were saved from: pass"
                " map_location='cpu'."
            )
        return fixes if pids else [*fixes, frameworks]


class MemoryFragmentation(Cause):
    """PyTorch has reserved enough memory, but in pieces that are each too small.

    The allocator can return a segment to the driver only when all of it is free, so one small live
    tensor can pin a large segment. Shapes that change from step to step make this worse.

    The sign is a large gap between reserved and allocated memory. PyTorch mentions fragmentation in
    every out-of-memory message, whether or not the figures show any.
    """

    id = "memory-fragmentation"
    title = "the reserved memory is split into pieces too small to use"
    check = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True {run} (Linux, PyTorch 2.1 or later)."
    general_summary = "PyTorch's cache may have held enough memory, but not in one piece."

    def weigh(self, incident: Incident) -> Weighing:
        if not (budget := incident.budget) or budget.figures.reserved is None:
            return
        share = budget.cached / budget.capacity
        if budget.cached + budget.free < budget.requested:
            yield RuledOut(
                f"the unused cache ({size(budget.cached)}) and the free memory together are less "
                f"than the {size(budget.requested)} requested"
            )
        elif share < _NOTICEABLE / 2 and budget.cached < GIB:
            yield RuledOut(f"only {size(budget.cached)} was reserved but unused")
        elif share >= _NOTICEABLE and budget.cached > budget.foreign:
            # With room left on the card, the cache was not what stood in the way.
            yield Clue(
                DECISIVE if share >= _LARGE_CACHE and not refused_with_room(budget) else STRONG
            )

    def summary(self, incident: Incident) -> str:
        if not (budget := incident.budget) or not budget.cached:
            return self.general_summary
        return (
            f"{size(budget.cached)} was reserved but unused, and no piece of it could hold "
            f"{size(budget.requested)}."
        )

    def fixes(self, incident: Incident) -> list[str]:
        setup = incident.setup
        if setup.torch.span.before <= (1, 10):
            setting = "Upgrade to PyTorch 2.1 or later, which has expandable_segments."
        elif setup.windows or setup.torch.span.before <= (2, 1):
            setting = "Set PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128. Results do not change."
        else:
            setting = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Results do not change."
        return [setting, "Pad inputs to a few fixed sizes, or run the largest batch first."]


class MemoryLeak(Cause):
    """Memory grows from step to step, until the card is full.

    Nearly always, something keeps a tensor together with the graph behind it: `total += loss`,
    `history.append(output)`, a recurrent state that is never detached, or an evaluation loop
    without `torch.no_grad()`.

    The sign is a failure after many good steps. One unusually large batch looks the same; the
    allocated memory over time tells the two apart.
    """

    id = "memory-leak"
    title = "memory grows from step to step"
    check = "torchtriage run {run}, which records the memory after every step: a leak never falls."
    general_summary = "If it fails only after many steps, tensors may be piling up between them."
    general_fixes = (
        "Keep numbers, not tensors: total += loss.item(), outputs.append(y.detach().cpu()).",
        "Evaluate under torch.no_grad(), and detach recurrent state between batches.",
    )
    signatures = (_GRADIENTS_LEFT_ON,)

    def weigh(self, incident: Incident) -> Weighing:
        budget, progress = incident.budget, incident.root.message.progress
        if budget and budget.needed < 0.5 * budget.capacity:
            yield Clue(STRONGLY_AGAINST)
        elif series := self._series(incident):
            about_memory = "out-of-memory" in incident.root.suspects
            yield Clue(DECISIVE, "it was still rising here", series[-1].quote, about_memory)
        elif hint := incident.seen(_GRADIENTS_LEFT_ON):
            yield Clue(STRONG, "so evaluation builds graphs, and keeps them", hint.quote)
        elif budget and budget.requested > _LARGE * budget.capacity:
            yield Clue(AGAINST)  # a leak ends on an ordinary request
        elif run := incident.long_run:
            yield Clue(
                STRONG if (run.epoch or 0) > 1 else FAIR,
                "the same work had fitted until here",
                run.quote,
            )
        elif progress or incident.phase in (Phase.START, Phase.LOADING):
            yield Clue(STRONGLY_AGAINST)

    def summary(self, incident: Incident) -> str:
        if series := self._series(incident):
            first, last = series[0], series[-1]
            highest = f"{last.amount:,g} {last.unit}".strip()
            return f"Memory use rose steadily, from {first.amount:,g} to {highest}."
        if run := incident.long_run:
            return f"The job ran until {how_far(run)}, so tensors may have been piling up."
        return self.general_summary

    def _series(self, incident: Incident) -> list[MemorySample]:
        samples = incident.evidence.all(MemorySample)
        if incident.long_run:  # else nvidia-smi has only seen the job start up
            samples += [
                MemorySample("nvidia-smi", reading.used_bytes / MIB, "MiB", False, reading.quote)
                for reading in incident.readings
            ]
        return growing_series(samples, on_host=False)


CAUSES = (OutOfMemory(), MemoryHeldElsewhere(), MemoryFragmentation(), MemoryLeak())
