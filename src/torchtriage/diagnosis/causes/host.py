"""The machine around the card ran out of something: RAM, shared memory, disk or time."""

from torchtriage.diagnosis.budget import growing_series, size
from torchtriage.diagnosis.cause import DECISIVE, FAIR, STRONG, Cause, Clue, Weighing
from torchtriage.diagnosis.causes.gpu_memory import RUNTIME_FULL, refused_with_room
from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.signature import Role, Signature
from torchtriage.diagnosis.stack import Phase
from torchtriage.evidence import MemorySample

_KILLED = Signature(
    "Kernel Restarting * appears to have died\nThe kernel appears to have died",
    says="The process was killed without a word, which is how Linux ends one when RAM runs out.",
    suspects={"job-ended": 1},
    signal="SIGKILL",
    role=Role.STOPPED,
)
_PAGE_FILE = Signature(
    """
    The paging file is too small
    WinError 1455
    os error 1455
    error code: <1455>
    页面文件太小
    """,
    says="Windows reached its commit limit: RAM and the page file together were used up.",
)
_NO_SPACE = Signature(
    """
    No space left on device
    Disk quota exceeded
    There is not enough space on the disk
    Not enough free disk space
    Not enough disk space
    database or disk is full
    No usable temporary directory found
    """,
    says="A write failed because the disk, or your quota on it, is full.",
    suspects={"shared-memory": 0.3},
)
_SEMAPHORES = r"semlock|synchronize\.py|shared_memory|_share_f|_new_shared|_new_using_f|/dev/shm"


class HostMemory(Cause):
    """The machine's RAM ran out, or the job's share of it: this is not the card's memory.

    Linux ends the largest process with SIGKILL, which leaves no traceback: you see only "Killed",
    exit code -9 or 137, or a dead DataLoader worker. `dmesg -T` and SLURM's `sacct` record it.

    Every DataLoader worker and every rank has its own copy of whatever it touches. On Windows, card
    memory also counts against the commit limit (RAM plus page file), so CUDA can report "out of
    memory" on a card that has room.
    """

    id = "host-memory"
    title = "the machine's RAM ran out"
    check = (
        "torchtriage run {run}, which records the job's RAM against its limit. For this crash:"
        " dmesg -T | grep -i 'killed process', or sacct -j JOB_ID -o State,MaxRSS,ReqMem"
    )
    general_summary = "The machine's RAM, not the card's memory, may have run out."
    signatures = (
        _KILLED,
        _PAGE_FILE,
        Signature(
            """
            oom-kill
            oom_kill event
            OOM Killed
            invoked oom-killer
            Out of memory: Kill
            Memory cgroup out of memory
            Exceeded job memory limit
            Exceeded step memory limit
            exceeded memory limit * being killed
            srun: error * Out Of Memory
            TERM_MEMLIMIT
            job killed: mem
            job killed: vmem
            session crashed after using all available RAM
            tried to allocate more memory than is available
            killed due to the node running low on memory
            killed due to memory pressure
            The node was low on resource: memory
            RayOutOfMemoryError
            State: OUT_OF_MEMORY
            OUT_OF_ME+
            Ran out of memory running task
            exceeded its memory limit
            gone over memory limit
            gone over cgroup memory limit
            """,
            says="The system killed the job for using more RAM than it may have.",
        ),
        Signature(
            """
            DefaultCPUAllocator
            Cannot allocate memory
            std::bad_alloc
            bad allocation
            not enough memory: you tried to allocate
            Unable to allocate * for an array
            _ArrayMemoryError
            HOST_ALLOCATION_FAILED
            Insufficient memory * Failed to allocate
            ArrowMemoryError
            memory allocation of * bytes failed
            Unable to allocate * bytes of pinned memory
            cudaHostAlloc * out of memory
            cudaMallocHost * out of memory
            Insufficient system resources exist
            """,
            says="An allocation in the machine's RAM failed.",
            suspects={"shared-memory": 0.3},
        ),
        Signature("MemoryError", says="An allocation in the machine's RAM failed.", loose=True),
    )

    def weigh(self, incident: Incident) -> Weighing:
        setup, budget = incident.setup, incident.budget
        if series := growing_series(incident.evidence.all(MemorySample), on_host=True):
            yield Clue(STRONG, "the process's memory was still rising here", series[-1].quote)
        if incident.is_(RUNTIME_FULL) and incident.phase is Phase.PINNING:
            yield Clue(DECISIVE)
        elif budget and refused_with_room(budget):
            yield Clue(STRONG if setup.system else FAIR, introduces=True)
        elif budget and setup.windows and budget.foreign > budget.reserved:
            yield Clue(STRONG, introduces=True)

    def summary(self, incident: Incident) -> str:
        figures = incident.root.message.memory
        if (budget := incident.budget) and refused_with_room(budget):
            return (
                f"The card had {size(budget.free)} free for a request of {size(budget.requested)}, "
                "so the system may have refused it: Windows and WSL back card memory with RAM."
            )
        if budget:
            return "Windows' commit limit (RAM plus page file) also caps what a card can hand out."
        if incident.phase is Phase.PINNING:
            return "The memory that ran out was pinned RAM for a batch, not the card's."
        if incident.root.owner == self.id and figures and figures.requested:
            return f"The machine's RAM had no room for another {size(figures.requested)}."
        return super().summary(incident)

    def fixes(self, incident: Incident) -> list[str]:
        fixes = [
            "Lower num_workers (each holds its own copy of the dataset) and set pin_memory=False."
        ]
        if incident.setup.windows or incident.is_(_PAGE_FILE):
            fixes.append(
                "Enlarge the page file (System Properties > Performance > Virtual memory)."
            )
        else:
            fixes.append(
                "Ask for more RAM: --mem on SLURM, --memory on Docker, memory= in .wslconfig."
            )
        fixes.append(
            "Read data from disk as it is needed, and do not collect outputs in lists. Remember "
            "that every rank loads its own copy of the model into RAM."
        )
        return fixes


class SharedMemory(Cause):
    """`/dev/shm` is too small for the batches of the DataLoader's workers, or for NCCL's buffers.

    Docker gives a container 64 MB of it by default. Touching a page that does not fit raises
    SIGBUS, so the usual signs are "Bus error", exit code -7, or "No space left on device" about a
    file named `torch_...` or `nccl-...`, on a machine whose disk has room.
    """

    id = "shared-memory"
    title = "/dev/shm is too small"
    check = "torchtriage env, inside the container: Docker's default of 64 MiB is too little."
    general_summary = "Shared memory (/dev/shm) may be too small for the workers or for NCCL."
    general_fixes = (
        (
            "Docker: run with --shm-size=8g or --ipc=host. Kubernetes: mount an emptyDir with "
            "medium: Memory at /dev/shm."
        ),
        (
            "If you cannot: num_workers=0 for the DataLoader, NCCL_SHM_DISABLE=1 for NCCL. Both are"
            " slower; neither changes results."
        ),
    )
    signatures = (
        Signature(
            """
            insufficient shared memory (shm)
            workers are out of shared memory
            unable to write to file </torch_
            unable to resize file </torch_
            unable to allocate shared memory
            unable to open shared memory object * No space
            unable to mmap * bytes from file </torch_
            Error while creating shared memory segment
            Error while attaching to shared memory segment
            failed to extend /dev/shm
            posix_fallocate failed * No space left on device
            No space left on device: /dev/shm
            Not enough space in /dev/shm
            failed to allocate * shared memory * /dev/shm
            """,
            says="Shared memory (/dev/shm) had no room for a worker's batch or an NCCL buffer.",
        ),
        Signature("/dev/shm has only\nThe SHMEM allocation limit is set", role=Role.HINT),
        Signature(
            signal="SIGBUS",
            says="A process died of SIGBUS, which is how a full /dev/shm shows itself.",
            suspects={"host-memory": 0.7, "disk-full": 0.5},
            role=Role.STOPPED,
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if incident.is_(_NO_SPACE) and incident.fails_in(_SEMAPHORES):
            yield Clue(DECISIVE * STRONG)


class DiskFull(Cause):
    """A checkpoint, a cache or a temporary file could not be written.

    `torch.save` reports it as "PytorchStreamWriter failed writing file" or "unexpected pos". The
    full disk is often not the one with your data: downloads go to `~/.cache`, and workers and
    compilers use `/tmp`. A quota, or a lack of inodes, has the same effect.
    """

    id = "disk-full"
    title = "the disk is full"
    check = "df -h . /tmp ~/.cache; df -i .; quota -s"
    general_summary = "A disk that the job writes to may be full."
    general_fixes = (
        "Free space, or move the output folder, TMPDIR, HF_HOME and TORCH_HOME to a larger disk.",
        "Keep fewer checkpoints. One that was being written is cut short: do not resume from it.",
    )
    signatures = (
        _NO_SPACE,
        Signature(
            """
            PytorchStreamWriter failed writing file
            inline_container.cc * unexpected pos
            enforce fail * unexpected pos
            basic_ios::clear: iostream error
            kind: StorageFull
            write(): fd * failed with
            Error while serializing * IoError
            enforce fail at inline_container * write
            kind: FilesystemQuotaExceeded
            """,
            says=(
                "A checkpoint could not be written to its end, which nearly always means a full"
                " disk."
            ),
        ),
    )

    def summary(self, incident: Incident) -> str:
        if path := incident.says(r"(?:on device|exceeded): '([^']{1,200})'"):
            return f"There was no room, or no quota, left to write {path[1]}."
        return super().summary(incident)


class JobEnded(Cause):
    """The job did not crash: it was told to stop.

    A scheduler sends SIGTERM at the time limit, on preemption and on `scancel`, and SIGKILL a
    little later. A closed terminal sends SIGHUP, and `nohup` does not shield `torchrun` from it.
    The tracebacks and NCCL errors that follow are the ranks being torn down.
    """

    id = "job-ended"
    title = "the job was ended from outside"
    check = "sacct -j JOB_ID -o State,Elapsed,Timelimit, or your scheduler's record of the job."
    general_summary = "The scheduler, or a person, may have ended the job."
    general_fixes = (
        (
            "Save checkpoints as you go and resume from the latest. On SLURM, --signal=USR1@120"
            " warns the job in time to save one, and --requeue restarts it."
        ),
    )
    signatures = (
        Signature(
            """
            DUE TO TIME LIMIT
            job killed: walltime
            Job not requeued because: timed-out
            Job has timed out
            reached its time limit
            exceeded the max allowed execution duration
            TERM_RUNLIMIT
            exceeded hard wallclock time
            MaxRuntimeExceeded
            Job was active longer than specified deadline
            """,
            says="The scheduler ended the job at its time limit.",
            fixes=("Ask for more time (--time on SLURM).", *general_fixes),
            role=Role.STOPPED,
        ),
        Signature(
            "DUE TO PREEMPTION\nDUE TO JOB REQUEUE\nTERM_PREEMPT\nTERM_OWNER\nwas preempted",
            says="The scheduler took the job's place away for another.",
            role=Role.STOPPED,
        ),
        Signature(
            "DUE TO NODE FAILURE",
            says="The scheduler ended the job because it lost one of its nodes.",
            suspects={"hardware-fault": 6},
            role=Role.STOPPED,
        ),
        Signature(
            "JOB * CANCELLED AT\nSTEP * CANCELLED AT\nslurmstepd * CANCELLED",
            says="The job was cancelled, by a person or by the scheduler.",
            suspects={"host-memory": 0.5},
            role=Role.PEER_LOST,
        ),
        Signature(
            "SIGTERMException",
            says="The job was told to stop with SIGTERM, and the log shows no error before that.",
            suspects={"host-memory": 1.5, "rank-desync": 1},
            signal="SIGTERM",
            role=Role.EXIT,
        ),
        Signature(
            says="The job got SIGHUP: its terminal or SSH session closed.",
            fixes=(
                "Start it inside tmux or screen, or with setsid; nohup is not enough for torchrun.",
            ),
            signal="SIGHUP",
            role=Role.STOPPED,
        ),
    )


class SlowingSteps(Cause):
    """Each step takes longer than the ones before. Only a recording shows this, as a warning.

    A graph that is never let go of grows with every step, and so does the backward pass through
    it. A list that is summed or copied at each step has the same effect. From outside, it is a card
    that is too hot or short of power, a job that has joined yours on the card, or swapping.

    It is harmless if the work grows on purpose, as with data that is sorted by length.
    """

    id = "slowing-steps"
    title = "the steps are getting slower"
    check = "Profile an early and a late step with torch.profiler, and compare them."
    general_summary = "The steps take longer and longer."
    general_fixes = (
        "Look for a tensor that is carried from step to step without .detach(), or a growing list.",
    )


CAUSES = (HostMemory(), SharedMemory(), DiskFull(), JobEnded(), SlowingSteps())
