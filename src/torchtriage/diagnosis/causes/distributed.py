"""Faults between the processes of one job."""

import re

from torchtriage.diagnosis.budget import USUAL_OVERHEAD_BYTES
from torchtriage.diagnosis.cause import DECISIVE, FAIR, STRONG, Cause, Clue, RuledOut, Weighing
from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.signature import Role, Signature
from torchtriage.evidence import Message

# Wrapping a model in DDP takes a few collectives; a failure among them is a failure to start.
_STARTUP_COLLECTIVES = 5
_STARTUP = r"init_process_group|rendezvous|_verify_param|_sync_module_states|_sync_params|new_group"

_COLLECTIVE_TIMEOUT = Signature(
    """
    Watchdog caught collective operation timeout
    WorkNCCL * before timing out
    Timeout at NCCL work
    failure detected by watchdog at work sequence
    due to a collective timeout
    watchdog got stuck for
    Heartbeat monitor timed out
    ProcessGroupNCCL watchdog hang
    Timed out waiting * for recv operation
    Timed out waiting * for send operation
    failed to pass monitoredBarrier
    NCCL operations have failed or timed out
    """,
    says="Ranks waited in a collective until it timed out: one of them never joined it.",
    suspects={"network": 2.5, "hardware-fault": 0.3},
    role=Role.STOPPED,
)
_PEER_LOST = Signature(
    """
    ncclRemoteError
    remote process exited or there was a network error
    Connection closed by peer
    Connection closed by remote peer
    Connection reset by peer
    NCCL communicator was aborted
    failed to recv, got 0 bytes
    Failed to recv * Connection was likely closed
    TCPStore * Broken pipe
    RuntimeError: Broken pipe
    DistNetworkError: Broken pipe
    RendezvousClosedError
    """,
    says="Another rank went away; its own log has the reason.",
    fixes=("Pass the logs of all ranks and nodes together: the first failure is not in this one.",),
    suspects={"network": 6, "host-memory": 1.5},
    role=Role.PEER_LOST,
)
_UNREACHABLE = Signature(
    """
    gloo * Connection refused
    gloo * No route to host
    gloo * Network is unreachable
    gloo * Connect timeout
    Gloo connectFullMesh failed
    client socket has timed out
    client socket has failed to connect to any
    connect() timed out
    RendezvousConnectionError
    RendezvousTimeoutError
    connection to the C10d store has failed
    Timed out initializing process group
    waiting for clients * joined
    RuntimeError: Socket Timeout
    DistStoreError
    DistNetworkError
    RuntimeError: Connection refused
    RuntimeError: Connection timed out
    RuntimeError: No route to host
    RuntimeError: Network is unreachable
    retrieving ncclUniqueId from
    RendezvousStateError
    TCP client failed to connect
    wait timeout after * keys
    """,
    says="A rank could not reach the others at the address that it was given.",
    suspects={"rank-desync": 2.5},
    role=Role.STOPPED,
)


def _collective_number(incident: Incident) -> int | None:
    found = incident.says(r"(?:SeqNum=|NCCL work: |sequence id: )(\d{1,12})")
    return int(found[1]) if found else None


def _lagging_ranks(incident: Incident) -> list[int]:
    """The ranks that had started fewer collectives than the others."""
    started: dict[int, int] = {}
    for message in incident.evidence.all(Message):
        text = message.quote.text
        count = re.search(r"ast enqueued (?:NCCL )?work: (\d{1,12})", text)
        rank = count and re.search(r"Rank (\d{1,6})\]", text)
        if count and rank:
            started[int(rank[1])] = int(count[1])
    return sorted(rank for rank, count in started.items() if count < max(started.values()))


class RankDesync(Cause):
    """The ranks did not run the same collectives in the same order, or one fell behind.

    The ranks that report the timeout are the ones that waited; the guilty rank is the silent one.
    It may have had fewer batches, taken another branch, logged or saved inside `if rank == 0` with
    a call that synchronises, or died.

    A longer timeout helps only if that rank is slow, as when it alone evaluates or preprocesses.
    """

    id = "rank-desync"
    title = "the ranks fell out of step"
    check = (
        "torchtriage run --hang-after 120 {run}, which shows where each rank waits, and for whom."
    )
    general_summary = "The ranks may not have run the same collectives."
    general_fixes = (
        (
            "Give every rank the same number of batches (DistributedSampler, or model.join()), and"
            " run no collective, skip or early exit on some ranks only."
        ),
        "If one rank does long work alone, raise timeout= in init_process_group.",
    )
    signatures = (
        _COLLECTIVE_TIMEOUT,
        _PEER_LOST,
        Signature(
            """
            Detected mismatch between collectives
            Mismatched collective detected
            Collectives differ in the following
            lagging/dead/mismatched ranks
            are the lagging ranks
            op.preamble.length <= op.nbytes
            Message truncated : received
            Forward order differs across ranks
            disagreement between rank
            Number of parameters is different across ranks
            tracing error at step
            Number of batches * differ across ranks
            DistributedOperationException
            """,
            says="The ranks ran different collectives, or the same one on different sizes.",
        ),
        Signature(
            """
            DDP expects same model across all ranks
            appears not to match sizes of the same param in process
            appears not to match strides of the same param in process
            """,
            says="The ranks built different models, or did not reach DDP's constructor together.",
            fixes=(
                (
                    "Build the same model on every rank, and call torch.cuda.set_device(local_rank)"
                    " first."
                ),
            ),
            suspects={"network": 3, "bad-device-index": 1},
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if (
            incident.is_(_UNREACHABLE)
            and not incident.passes_through(_STARTUP)
            and incident.frames
            and incident.says("Socket Timeout|wait timeout")
        ):
            # The ranks have already met, so they can reach each other; one is late.
            yield Clue(STRONG if incident.passes_through("barrier|_first") else FAIR)
        figures = incident.root.message.memory
        absurd = figures and (figures.requested or 0) >= 2**40
        if absurd and incident.passes_through(r"_object(_list)?\b"):
            # The size that one rank announced was another collective's data.
            yield Clue(DECISIVE, introduces=True)

    def summary(self, incident: Incident) -> str:
        if incident.root.message.memory and not incident.vague:
            return (
                "A collective on Python objects read an absurd size: the ranks were in different"
                " collectives."
            )
        if not incident.is_(_COLLECTIVE_TIMEOUT):
            return super().summary(incident)
        number, kind = _collective_number(incident), incident.says(r"OpType=(\w+)")
        lagging = ", ".join(map(str, _lagging_ranks(incident)))
        wait = incident.says(r"Timeout\(ms\)=(\d{1,12})")
        return (
            f"Ranks waited {f'{int(wait[1]) // 1000:,} s ' if wait else ''}"
            f"in {kind[1] if kind else 'a collective'}{f' number {number:,}' if number else ''}, "
            f"which {f'rank {lagging}' if lagging else 'another rank'} never joined."
        )


class Network(Cause):
    """The ranks cannot reach each other.

    Between machines: a wrong MASTER_ADDR, a closed port, or NCCL or gloo choosing the wrong
    interface (docker0, or a loopback address from /etc/hosts). Within a machine: a port that an
    earlier run still holds, or peer-to-peer transfers that the motherboard silently drops.

    Such faults show at the start. A job that has completed collectives had a working network.
    """

    id = "network"
    title = "the ranks cannot connect"
    check = (
        "Run with NCCL_DEBUG=INFO: it shows the interface that was chosen and the first call that"
        " failed."
    )
    general_summary = (
        "The ranks may be unable to reach each other, over the network or card to card."
    )
    general_fixes = (
        (
            "Name the interface that links the machines in NCCL_SOCKET_IFNAME and"
            " GLOO_SOCKET_IFNAME, and check that every node can reach MASTER_ADDR on MASTER_PORT."
        ),
        (
            "Try NCCL_P2P_DISABLE=1 on one machine, or NCCL_IB_DISABLE=1 on several. Both are"
            " slower; neither changes results."
        ),
    )
    signatures = (
        Signature(
            """
            server socket has failed to listen
            server socket has failed to bind
            RuntimeError: Address already in use
            EADDRINUSE
            """,
            says="The port for the ranks' meeting point is taken, usually by an earlier run.",
            fixes=("End the earlier run, or choose another port: torchrun --master_port=29501.",),
        ),
        Signature(
            """
            socketStartConnect * failed
            socketPollConnect
            Call to connect returned
            NCCL WARN Connect to * failed
            Bootstrap : no socket interface found
            No socket interface found
            Unable to find address for
            Call to ibv_ * failed
            NET/IB : Got completion
            NET/IB : Got async event
            NET/OFI * error
            wrong magic
            Socket creation failed
            Net : Call to * failed
            NET/Socket : message truncated
            Error: network * not found
            mlx5: * got completion with error
            failed to open CUDA IPC handle
            Failed to bind NVLink SHARP
            Cannot assign requested address * gloo
            gloo * Cannot assign requested address
            gloo * Address family not supported
            ifa != nullptr
            peer access is not supported between
            peer mapping resources exhausted
            doesn't support faster communication broadband via P2P
            transport/p2p.cc * WARN Cuda failure
            """,
            says="NCCL could not open or keep a connection between two ranks.",
        ),
        _UNREACHABLE,
    )

    def weigh(self, incident: Incident) -> Weighing:
        if not incident.is_(_COLLECTIVE_TIMEOUT, _PEER_LOST):
            return
        number = _collective_number(incident)
        if lagging := _lagging_ranks(incident):
            yield RuledOut(
                f"rank {lagging[0]} never started the collective that the others waited in"
            )
        elif number and number > _STARTUP_COLLECTIVES:
            yield Clue(1 / STRONG)
        elif number or incident.passes_through(_STARTUP):
            yield Clue(
                STRONG if number == 1 else FAIR,
                "it failed as the ranks were first meeting",
                incident.root.quote,
            )


class BadDeviceIndex(Cause):
    """The job asks for a card that it cannot see, or puts two ranks on one card.

    CUDA numbers the visible cards from 0. With CUDA_VISIBLE_DEVICES=2,3, or two cards from a
    scheduler, they are cuda:0 and cuda:1. A checkpoint remembers the card that it was saved from,
    and a launcher starts as many ranks as it is told to, whatever the machine has.
    """

    id = "bad-device-index"
    title = "the job asks for a card that it cannot have"
    check = "torchtriage env, inside the job: it lists the cards that CUDA shows there."
    general_summary = (
        "CUDA_VISIBLE_DEVICES, or the job's card numbers, may not match the cards that are there."
    )
    general_fixes = (
        (
            "Use indices below torch.cuda.device_count(), and start no more ranks on a machine than"
            " it has cards (--nproc_per_node)."
        ),
        (
            "Call torch.cuda.set_device(LOCAL_RANK), not the global rank, before anything uses"
            " CUDA; load checkpoints with map_location."
        ),
    )
    signatures = (
        Signature(
            """
            invalid device ordinal
            Invalid device id
            CUDA_ERROR_INVALID_DEVICE
            device >= 0 && device < num_gpus
            but torch.cuda.device_count() is
            You requested gpu * But your machine only has
            You requested GPUs * But your machine only has
            Device index out of range
            is not a valid device ordinal
            is not recognized, available devices are
            Invalid device argument
            Expected a valid device index
            No slot * specified on host
            hasPrimaryContext expects a valid device index
            but only * GPUs are available
            hipErrorInvalidDevice)
            CUDA_VISIBLE_DEVICES * invalid device
            """,
            says="The job used a card number that is not among the cards it can see.",
        ),
        Signature(
            "Duplicate GPU detected",
            says="Two ranks are on the same card, which NCCL does not allow.",
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        # A rank that touches card 0 before set_device leaves a bare context there.
        others = incident.budget.other_processes if incident.budget else []
        if sum(used <= USUAL_OVERHEAD_BYTES for _, used in others) >= 3:
            yield Clue(FAIR, introduces=True)

    def summary(self, incident: Incident) -> str:
        if incident.budget:
            return (
                "Several other processes hold a little of this card each, as ranks do that all"
                " start on card 0."
            )
        if pair := incident.says(r"rank (\d+) and rank (\d+) both on"):
            return f"Ranks {pair[1]} and {pair[2]} are on the same card, which NCCL does not allow."
        return super().summary(incident)


class Hang(Cause):
    """The job stood still, and no rank was waiting in a collective for another.

    `torchtriage run --hang-after SECONDS` shows the line. In a DataLoader, the workers are stuck:
    on a slow file system, or on a lock that they inherited by `fork` (OpenCV, tokenizers, h5py).
    At `.item()`, `.cpu()` or `synchronize()`, an earlier kernel has not returned.

    A slow download or checkpoint looks the same until it ends.
    """

    id = "hang"
    title = "the job stood still"
    check = "torchtriage run --hang-after 120 {run}, which shows the line that it stands at."
    general_summary = "The job may be waiting for something that never comes."
    general_fixes = (
        (
            "See what that line waits for. In a DataLoader, try num_workers=0; at .item() or"
            " .cpu(), --trace stops at the kernel that does not return."
        ),
        "If the line is only slow, give it more time, and raise --hang-after.",
    )


CAUSES = (RankDesync(), Network(), BadDeviceIndex(), Hang())
