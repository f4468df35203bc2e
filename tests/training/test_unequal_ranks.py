"""Real torchrun and gloo. The checks are in unequal_ranks.py."""

import os
import subprocess
import sys

import pytest
import unequal_ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_of_unequal_speed_and_memory_match_one_process(ranks, warm_python, tmp_path):
    (tmp_path / "sitecustomize.py").touch()  # the warm Python imports one
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    done = subprocess.run(
        [*launcher, f"--nproc-per-node={ranks}", warm_python, unequal_ranks.__file__],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    passed = [line for line in done.stdout.splitlines() if line in unequal_ranks.SCENARIOS]
    assert (passed, done.returncode) == (list(unequal_ranks.SCENARIOS), 0), done.stderr
