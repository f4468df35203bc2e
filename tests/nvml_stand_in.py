"""A driver for tests: the real nvidia-ml-py runs above nvml_stand_in.c.

driver = StandIn(tmp_path, Card(used_mib=9000, processes={4242: 9000}))
subprocess.run(command, env={**os.environ, **driver.environment})
driver.cards[0].used_mib = 12000; driver.xid(0, 79)    # while the command runs
driver.save()
"""

import ctypes
import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = "!3", "!4", "!6"
DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, GPU_IS_LOST, VERSION_MISMATCH = "!9", "!12", "!15", "!18"
HANG = "hang"
EXCLUSIVE, PROHIBITED = 3, 2
POWER_CAP, HW_SLOWDOWN, HW_THERMAL = 0x4, 0x8, 0x40
_NOT_AVAILABLE = 2**64 - 1
_MIG_SLOTS = 7


@dataclass
class Card:
    name: str = "Tesla T4"
    capability: tuple = (7, 5)
    total_mib: int = 15360
    used_mib: int = 0
    reserved_mib: int = 256
    processes: dict = field(default_factory=dict)  # pid: MiB
    graphics: dict = field(default_factory=dict)
    bus: int | None = None  # by default, in NVML's order
    compute_mode: int = 0
    celsius: int = 40
    busy: int = 0
    throttle: int = 0
    ecc: int | str = NOT_SUPPORTED
    display: bool = False
    wddm: bool = False  # also WSL
    mig: list | None = None  # a Card for each instance
    error: str = ""  # what every query answers, such as GPU_IS_LOST

    def answers(self, handle):
        def listed(processes):
            sizes = {p: _NOT_AVAILABLE if self.wddm else mib << 20 for p, mib in processes.items()}
            return " ".join(f"{pid} {size}" for pid, size in sizes.items())

        answers = {
            "open": "",
            "name": self.name,
            "uuid": uuid(handle - 1),
            "bus": handle if self.bus is None else self.bus,
            "capability": "{} {}".format(*self.capability),
            "memory": f"{self.total_mib << 20} {self.reserved_mib << 20} {self.used_mib << 20}",
            "computing": listed(self.processes),
            "drawing": listed(self.graphics),
            "display": int(self.display),
            "driver_model": "0 0" if self.wddm else NOT_SUPPORTED,
            "events": NOT_SUPPORTED if self.wddm else "",
            **{k: getattr(self, k) for k in ("compute_mode", "celsius", "busy", "throttle", "ecc")},
        }
        if self.mig is not None:
            answers |= dict.fromkeys(("memory", "computing", "drawing"), NO_PERMISSION)
            answers |= {"mig": "1 1", "mig_slots": _MIG_SLOTS, "busy": NOT_SUPPORTED}
            for slot in range(_MIG_SLOTS):
                taken = slot < len(self.mig)
                answers[f"instance{slot}"] = 100 * handle + slot if taken else NOT_FOUND
        return dict.fromkeys(answers, self.error) if self.error else answers


def uuid(index, prefix="GPU"):
    return f"{prefix}-{index:08x}-aaaa-bbbb-cccc-ddddeeeeffff"


class StandIn:
    def __init__(self, folder, *cards, driver="550.54.15", cuda=(12, 4), init=""):
        self.cards, self.driver, self.cuda, self.init = list(cards), driver, cuda, init
        self._xids = []
        self._path = Path(folder) / "nvml-scenario"
        self._library = _compiled(before_510=int(driver.split(".")[0]) < 510)
        self.save()

    @property
    def environment(self):
        return {"NVML_STAND_IN": str(self._path), "LD_LIBRARY_PATH": self._library.name}

    def use_here(self, monkeypatch):
        """Puts it under this process's nvidia-ml-py, until the test ends."""
        import pynvml

        library = ctypes.CDLL(os.path.join(self._library.name, "libnvidia-ml.so.1"))
        monkeypatch.setenv("NVML_STAND_IN", str(self._path))
        monkeypatch.setattr(pynvml, "nvmlLib", library)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return self

    def xid(self, index, code):
        self._xids.append(f"{index + 1} {code}")
        self.save()

    def save(self):
        handles = {
            0: {
                "init": self.init,
                "driver": self.driver,
                "cuda": 1000 * self.cuda[0] + 10 * self.cuda[1],
                "count": len(self.cards),
                "xids": len(self._xids),
                **{f"xid{position}": xid for position, xid in enumerate(self._xids)},
            }
        }
        for handle, card in enumerate(self.cards, start=1):
            handles[handle] = card.answers(handle)
            for number, instance in enumerate(card.mig or (), start=100 * handle):
                answers = instance.answers(number) | {"uuid": uuid(number, "MIG")}
                own = ("name", "uuid", "memory", "computing", "drawing")
                handles[number] = {key: answers[key] for key in own}
        lines = (
            f"{h}.{key}={value}\n" for h, all_ in handles.items() for key, value in all_.items()
        )
        draft = self._path.with_suffix(".draft")
        draft.write_text("".join(lines))
        draft.replace(self._path)


@cache
def _compiled(before_510):
    folder = tempfile.TemporaryDirectory(prefix="nvml-stand-in-")
    source, library = Path(__file__).with_suffix(".c"), f"{folder.name}/libnvidia-ml.so.1"
    flags = ["-DBEFORE_510"] if before_510 else []
    subprocess.run(["gcc", "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    return folder
