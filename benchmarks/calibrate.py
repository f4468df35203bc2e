"""Runs fixed programs on the real card and on its virtual twin, and compares their allocations.

Each run has a process of its own, and is recorded by PyTorch's own memory history. A dispatch mode
or a storage's finalizer would change the allocations that it watched.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtriage import virtual
from torchtriage.catalog.cards import variants_of

HERE = Path(__file__).resolve().parent
EXAMPLES, MODELS = HERE.parent / "examples", HERE / "calibrate_models.py"
# The batches are small: all fit a card of 8 GB but Sei, whose weights and state alone do not.
PROGRAMS = {
    "sei": [EXAMPLES / "sei.py", "--batch-size=2", "--workers=0"],
    "cifar": [EXAMPLES / "cifar.py"],
    "atacworks": [EXAMPLES / "atacworks.py", "--fixed", "--batch-size=16"],
    "yolo": [EXAMPLES / "yolo.py", "--batch-size=2"],
    "cassava": [EXAMPLES / "cassava.py", "--batch-size=2"],
    **{name: [MODELS, name] for name in ("resnet50", "vgg16", "convnext", "mobilenet")},
    **{name: [MODELS, name] for name in ("attention", "lstm", "gru")},
    **{f"{name}-fp16": [MODELS, name, "--autocast"] for name in ("resnet50", "attention", "lstm")},
}
STEPS = 3
FIGURES = ("allocated", "reserved", "context")


class Enough(BaseException):
    """Stops the program, past its own `except Exception`."""


def record(command):
    """Runs a program's first steps in this process, on whatever card it has."""
    steps = iter(range(1, STEPS + 1))

    def count_step(*_):
        if next(steps) == STEPS:
            raise Enough

    random.seed(0)
    torch.manual_seed(0)
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(stacks="python")
    ending, sys.argv = "finished", [str(part) for part in command]
    with register_optimizer_step_post_hook(count_step):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except Enough:
            pass
        except torch.OutOfMemoryError:
            ending = "out of memory"
    free, total = torch.cuda.mem_get_info()
    return {
        "gpu": torch.cuda.get_device_name(),
        "total": total,
        "torch": torch.__version__,
        "ending": ending,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "context": total - free - torch.cuda.memory_reserved(),  # with any other process's memory
        "trace": [
            [event["action"], event.get("addr"), event["size"], event["stream"], place_of(event)]
            for event in torch.cuda.memory._snapshot()["device_traces"][0]
        ],
    }


def place_of(event):
    """The innermost frame. A real backward pass runs on a thread that has none."""
    return next((f"{Path(f['filename']).name}:{f['line']}" for f in event["frames"]), "")


def differences(real, twin):
    """Where the sequences of requests first part, and the sizes that one has more of."""
    runs = {"real": real, "virtual": twin}
    requests = {
        side: [(e[0], e[2], e[4]) for e in run["trace"] if e[0] in ("alloc", "free_requested")]
        for side, run in runs.items()
    }
    agreeing = (one[:2] == other[:2] for one, other in zip(*requests.values(), strict=False))
    alike = sum(itertools.takewhile(bool, agreeing))
    counts, places = {side: Counter() for side in runs}, {}
    for side, events in requests.items():
        for action, size, place in events:
            if action == "alloc":
                counts[side][size] += 1
                places.setdefault((side, size), {})[place] = None
    return {
        **{name: {side: run[name] for side, run in runs.items()} for name in (*FIGURES, "ending")},
        "events": {side: len(events) for side, events in requests.items()},
        "events_alike": alike,
        "first_difference": {side: events[alike : alike + 5] for side, events in requests.items()},
        "surplus": {
            side: [
                {"bytes": size, "times": times, "places": list(places[side, size])}
                for size, times in sorted((counts[side] - counts[other]).items(), reverse=True)
            ]
            for side, other in (("real", "virtual"), ("virtual", "real"))
        },
    }


def summary(name, found):
    errors = ", ".join(
        f"{figure} {(found[figure]['virtual'] - found[figure]['real']) / 2**20:+.0f} MiB of "
        f"{found[figure]['real'] / 2**20:,.0f}"
        for figure in FIGURES
    )
    endings = [f"; {side}: {how}" for side, how in found["ending"].items() if how != "finished"]
    alike = f"the first {found['events_alike']:,} of {found['events']['real']:,} events agree"
    return f"{name:<15} {errors}; {alike}{''.join(endings)}"


def twin_of(name, total_bytes):
    cards = variants_of(name)
    if not cards:
        sys.exit(f"The catalog has no {name}. Add it to src/torchtriage/catalog/data/gpus.csv.")
    return min(cards, key=lambda c: (c.name != name, abs((c.cuda_total_mib << 20) - total_bytes)))


def run(name, path, like=None):
    """Records a program in a new process: on the real card, or on a virtual one `like` it."""
    command = [sys.executable, __file__, name, "--record", path]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if like:
        command, visible = [*command, "--twin", like["gpu"], str(like["total"])], "0"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": visible}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
    return json.loads(gzip.decompress(path.read_bytes()))


def calibrate(names, folder, stand_in=None):
    folder.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in names:
        try:
            real = run(name, folder / f"{name}.real.json.gz", stand_in)
            found = differences(real, run(name, folder / f"{name}.virtual.json.gz", real))
        except subprocess.CalledProcessError:
            print(f"{name:<15} failed with the error above", flush=True)
            failed = True
        else:
            (folder / f"{name}.differences.json").write_text(json.dumps(found, indent=1))
            print(summary(name, found), flush=True)
    print(f"Both traces and their differences are in {folder}")
    return int(failed)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"by default, all of: {' '.join(PROGRAMS)}")
    parser.add_argument("--out", type=Path, default=Path("calibration"))
    parser.add_argument("--stand-in", metavar="GPU", help="try it out with no real card")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--twin", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"no program is named {', '.join(sorted(unknown))}")
    if options.record:
        if options.twin:
            virtual.switch_on([twin_of(options.twin[0], int(options.twin[1]))])
        recording = record(PROGRAMS[options.programs[0]])
        options.record.write_bytes(gzip.compress(json.dumps(recording).encode()))
        return 0
    if not (options.stand_in or torch.cuda.is_available()):
        parser.exit(2, f"Calibration needs a real GPU, and torch {torch.__version__} sees none.\n")
    stand_in = options.stand_in and {"gpu": options.stand_in, "total": 0}
    return calibrate(options.programs or PROGRAMS, options.out.resolve(), stand_in)


if __name__ == "__main__":
    sys.exit(main())
