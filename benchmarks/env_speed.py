"""Times `env` side by side with `import torch`, and with two peers if a venv of them is named.

    python benchmarks/env_speed.py [VENV_WITH_CUDA_DOCTOR_AND_ENV_DOCTOR]

Everything checks this Python's torch. The peers run without a network, under `unshare`.
"""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

TARGET = 1.5
ROUNDS = 5
PEERS = {"cuda-doctor": ["diagnose"], "env-doctor": ["check"]}


def seconds(command: list[str], environment: dict[str, str], folder: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True)
    elapsed = time.perf_counter() - start
    if b"Traceback" in done.stderr or (done.returncode and not done.stdout):
        raise SystemExit(f"failed: {command}\n{done.stderr.decode()}")
    return elapsed


def main(peers_venv: str = "") -> int:
    ours = [sys.executable, "-m", "torchtriage", "env", "--python", sys.executable]
    commands = {
        "import torch": ([sys.executable, "-c", "import torch"], {**os.environ}),
        "torchtriage env": (ours, {**os.environ}),
    }
    with tempfile.TemporaryDirectory() as folder:
        if peers_venv:
            venv = Path(peers_venv).resolve()
            # Their own packages first, then ours, where they find torch.
            paths = [*map(str, venv.glob("lib/*/site-packages")), sysconfig.get_path("purelib")]
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "HOME": folder}
            for name, arguments in PEERS.items():
                command = ["unshare", "-rn", str(venv / "bin" / name), *arguments]
                commands[name] = (command, environment)
        rounds = [
            {name: seconds(*command, folder) for name, command in commands.items()}
            for _ in range(1 + ROUNDS)
        ][1:]
    medians = {name: statistics.median(times[name] for times in rounds) for name in commands}
    for name, median in medians.items():
        print(f"{name:16} {median:5.2f} s  {median / medians['import torch']:.2f} x")
    met = medians["torchtriage env"] <= TARGET * medians["import torch"]
    print(f"target: at most {TARGET} x; {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
