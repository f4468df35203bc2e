import sys

import calibrate
import pytest
import torch

PROGRAM = """\
import sys, torch
model = torch.nn.Linear(256, 256).cuda()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(50):
    output = model(torch.ones(8, 256, device="cuda"))
    extra = torch.empty(int(sys.argv[1]), dtype=torch.uint8, device="cuda")
    output.sum().backward()
    optimizer.step()
"""


@pytest.fixture
def record(switch_on, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    (tmp_path / "job.py").write_text(PROGRAM)

    def record(extra_bytes):
        switch_on("t4")
        return calibrate.record([tmp_path / "job.py", extra_bytes])

    return record


@pytest.mark.slow
def test_a_planted_allocation_is_found_at_its_line(record):
    plain, planted = record(0), record(30 << 20)
    same = calibrate.differences(plain, record(0))
    assert same["events_alike"] == same["events"]["real"] > 20
    assert same["surplus"] == {"real": [], "virtual": []}
    found = calibrate.differences(planted, plain)
    surplus = {"bytes": 30 << 20, "times": calibrate.STEPS, "places": ["job.py:6"]}
    assert found["surplus"] == {"real": [surplus], "virtual": []}
    assert found["first_difference"]["real"][0] == ("alloc", 30 << 20, "job.py:6")
    assert "allocated -60 MiB" in calibrate.summary("job", found)


def test_a_full_card_still_leaves_a_trace(record):
    recording = record(1 << 40)
    assert recording["ending"] == "out of memory"
    assert [event[2] for event in recording["trace"] if event[0] == "oom"] == [1 << 40]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real card")
def test_without_a_card_it_says_so(capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        calibrate.main(["--out", str(tmp_path / "out")])
    assert "needs a real GPU" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_twin_has_the_real_cards_memory():
    sizes = [calibrate.twin_of("NVIDIA GeForce RTX 3060", gib << 30).total_mib for gib in (8, 12)]
    assert sizes == [8192, 12288]
