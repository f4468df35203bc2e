"""`env` on a real card. These skip without one."""

import json
import os
import subprocess
import sys

import pytest
from support import torchtriage

from torchtriage.machine import this_machines_cards

pytestmark = pytest.mark.gpu

HOLD = """
import torch
held = torch.empty(int(0.9 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
print(flush=True)
input()
"""


@pytest.fixture(autouse=True)
def _needs_a_card():
    if not (this_machines_cards() and pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("needs an NVIDIA card and a CUDA build")


def report(**variables):
    environment = {**os.environ, **variables}
    done = torchtriage("env", "--python", sys.executable, "--json", "-", env=environment)
    return json.loads(done.stdout)


def test_a_working_card_passes():
    answer = report()
    assert (answer["verdict"], answer["findings"]) == ("clean", [])
    lines = {line["name"]: line["value"] for line in answer["environment"]}
    assert "libcuda.so" in lines["CUDA libraries"] or os.name == "nt"
    assert any("test passed" in value for value in lines.values())


def test_our_order_of_the_cards_is_cudas():
    import torch

    names = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    assert [card.name for card in this_machines_cards()] == names


def test_hidden_cards_are_named():
    assert report(CUDA_VISIBLE_DEVICES="-1")["findings"][0]["cause"] == "bad-device-index"


def test_memory_held_by_another_process_is_named():
    first = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], env=os.environ | first, **pipes) as holder:
        holder.stdout.readline()
        finding = report(**first)["findings"][0]
        holder.communicate(b"\n")
    assert finding["cause"] in ("memory-held-elsewhere", "gpu-busy")
