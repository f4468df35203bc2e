"""A job under the real torchrun, through the whole of `rehearse`."""

import json
import socket
import subprocess
import sys

import pytest
from protected import fill

pytestmark = pytest.mark.one_build

SCRIPT = """\
import os, pickle
import torch
import torch.distributed as dist

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group()
weights = torch.randn(4, device="cuda")
if rank == 0:
    torch.save({"epoch": 1}, "last.pt")
    pickle.dump(weights.tolist(), open("layer", "wb"))
    os.system("rm notes.txt")
dist.barrier()
assert torch.load("last.pt") == {"epoch": 1} and not os.path.exists("notes.txt")
if rank == 0:
    dist.all_reduce(weights)
"""


def test_a_collective_on_one_rank_is_reported_and_nothing_is_lost(tmp_path):
    files = {"train.py": SCRIPT, "last.pt": "a week's work", "notes.txt": "notes"}
    fill(tmp_path, files)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc_per_node=2 --master_addr=127.0.0.1 --master_port={port}"
    )
    rehearse = "-m torchtriage rehearse --gpu t4 --gpu t4 --json - --"
    command = [sys.executable, *rehearse.split(), sys.executable, *torchrun.split(), "train.py"]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    assert result.returncode == 1, result.stderr
    finding = json.loads(result.stdout)["findings"][0]
    assert (finding["cause"], finding["location"]["line"]) == ("rank-desync", 16)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
