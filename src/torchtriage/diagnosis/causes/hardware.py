"""The card itself failed, or the system reset it."""

from torchtriage.catalog.faults import Xid, xids
from torchtriage.diagnosis import disguises
from torchtriage.diagnosis.cause import FAIR, STRONG, Cause, Clue, Weighing
from torchtriage.diagnosis.incident import Incident, how_far
from torchtriage.diagnosis.signature import Role, Signature
from torchtriage.evidence import CardReading

# Consumer cards begin to slow themselves down a little below this.
_HOT_CELSIUS = 90


def _xid_signature(xid: Xid) -> Signature:
    wordings = (
        f"NVRM: Xid (*): {xid.code},\nXid {xid.code},\nXid {xid.code}:\nXid error {xid.code}:"
    )
    says = f"The driver logged Xid {xid.code}: {xid.meaning[0].lower()}{xid.meaning[1:]}."
    if xid.usual_fault == "hardware":
        return Signature(wordings, says, (f"{xid.action}.",), role=Role.PROOF)
    # These weights include the hardware's own, which is below the usual one of an owner.
    if xid.usual_fault == "program":
        suspects = {"custom-kernel": 3, "index-out-of-range": 3, "hardware-fault": 2}
        return Signature(wordings, says, suspects=suspects, role=Role.PEER_LOST)
    if xid.usual_fault == "driver":
        suspects = {"hardware-fault": 5, "driver-broken": 4, "watchdog-timeout": 1}
        return Signature(wordings, says, (f"{xid.action}.",), suspects, Role.STOPPED)
    return Signature(wordings, suspects={"hardware-fault": 0}, role=Role.EXIT)


class HardwareFault(Cause):
    """The card, its memory, its power or its link failed.

    The proof is in the kernel log, as an Xid: 79 is a card that has dropped off the bus, 48, 94 and
    95 are memory errors, 74 is NVLink. Xids 13, 31 and 43 usually mean a faulty program instead.

    Without a kernel log, suspect the hardware when errors come at random points, differ from run
    to run, and stay with one card.
    """

    id = "hardware-fault"
    title = "the card itself failed"
    check = (
        "sudo dmesg -T | grep -i xid, and pass those lines with this log; or torchtriage run {run},"
        " which records them."
    )
    general_summary = (
        "If the error comes at random points and stays with one card, that card, its power or its"
        " cooling may be failing."
    )
    general_fixes = (
        "Resume from the last checkpoint on another card or node, and report this one.",
        (
            "On your own machine: remove any overclock, check power cables and cooling, and try a"
            " lower power limit (nvidia-smi -pl)."
        ),
    )
    signatures = (
        Signature(
            """
            uncorrectable ECC error
            CUDA_ERROR_ECC_UNCORRECTABLE
            """,
            says="The card's memory had an error that ECC could not correct.",
            role=Role.PROOF,
            proves=True,
        ),
        Signature(
            """
            fallen off the bus
            GPU is lost
            Unable to determine the device handle for GPU
            uncorrectable NVLink error
            over nvlink or a hardware error
            GPU requires reset
            NV_ERR_RESET_REQUIRED
            NV_ERR_GPU_IS_LOST
            P2P is disabled between NVLINK connected
            RmInitAdapter failed
            HW Exception by GPU
            """,
            says="The card, or its link, stopped answering.",
            role=Role.PROOF,
        ),
        *map(_xid_signature, xids().values()),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if not incident.vague:
            return
        for reading in incident.evidence.all(CardReading):
            if reading.uncorrected_ecc_errors or (reading.celsius or 0) >= _HOT_CELSIUS:
                errors = reading.uncorrected_ecc_errors
                note = f"{errors:,} uncorrected ECC errors" if errors else f"{reading.celsius} °C"
                yield Clue(
                    STRONG,
                    f"card {reading.index}: {note}",
                    reading.quote,
                    incident.root.role is Role.VAGUE,
                )
                return
        if incident.root.role is Role.VAGUE and (run := incident.long_run):
            yield Clue(FAIR, f"the same code had run until {how_far(run)}", run.quote)


class WatchdogTimeout(Cause):
    """The system reset a card that drives a display, because one kernel ran too long.

    Windows allows 2 seconds (TDR), and X on Linux a few. This is not NCCL's watchdog, whose
    timeouts are about ranks waiting for each other.
    """

    id = "watchdog-timeout"
    title = "the display watchdog killed a long kernel"
    check = (
        "nvidia-smi: Disp.A shows whether this card drives a display. On Windows, look for nvlddmkm"
        " in the Event Viewer."
    )
    general_summary = (
        "If this card drives a display, the system may have reset it during a long kernel."
    )
    general_fixes = (
        "Train on a card that drives no display, or shorten each kernel with a smaller batch.",
        (
            'On Windows, raise TdrDelay in the registry; on Linux, set Option "Interactive" "0" in'
            " xorg.conf."
        ),
    )
    signatures = (
        Signature(
            """
            the launch timed out and was terminated
            CUDA_ERROR_LAUNCH_TIMEOUT
            nvlddmkm stopped responding
            DXGI_ERROR_DEVICE_HUNG
            VIDEO_TDR
            """,
            says="A kernel ran for longer than the display's watchdog allows.",
            suspects={"hardware-fault": 1},
        ),
    )

    def weigh(self, incident: Incident) -> Weighing:
        if not incident.is_(disguises.LAUNCH_FAILURE, disguises.UNKNOWN_ERROR):
            return
        if system := incident.setup.system:
            yield Clue(STRONG, "Windows resets a card after 2 seconds in one kernel", system.quote)
        elif display := next((r for r in incident.readings if r.drives_display), None):
            yield Clue(FAIR, "this card drives a display", display.quote)


CAUSES = (HardwareFault(), WatchdogTimeout())
