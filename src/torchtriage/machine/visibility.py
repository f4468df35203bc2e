"""Which of NVML's cards CUDA shows to a process, and in what order."""

import re
from collections.abc import Mapping, Sequence

from torchtriage.catalog.cards import find_card
from torchtriage.evidence.machine import Gpu


def visible(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """`cuda:0` first. Among unlike cards it is a guess: CUDA's rule for fastest is not public."""
    usable = [gpu for gpu in gpus if not gpu.problem]
    ordered = sorted(usable, key=lambda gpu: gpu.bus_id)
    if environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        ordered.sort(key=_speed, reverse=True)
    if (wanted := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        ordered = _chosen(ordered, wanted)
    # A process gets one MIG instance, and then no whole card.
    return [gpu for gpu in ordered if gpu.mig][:1] or ordered


def _speed(gpu: Gpu) -> tuple[tuple[int, ...], float]:
    card = find_card(gpu.name)
    return gpu.capability, (card.fp32_tflops if card else None) or 0


def _chosen(ordered: list[Gpu], wanted: str) -> list[Gpu]:
    """The list ends at its first entry that names no card. A repeated entry empties it."""
    numbered = list(dict.fromkeys(gpu.index for gpu in ordered))
    chosen: list[Gpu] = []
    for entry in map(str.strip, wanted.split(",")):
        if number := re.match(r"\+?(\d{1,9})", entry):
            index = numbered[int(number[1]) :][:1]
            named = [gpu for gpu in ordered if gpu.index in index][:1]
        else:
            named = [gpu for gpu in ordered if entry and gpu.uuid.startswith(entry)]
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen
