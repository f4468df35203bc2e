"""A user's install: into an empty environment outside the checkout, with no torch."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import EXAMPLES, ROOT

PIP = (sys.executable, "-m", "pip")
JOB = "import torch\ntorch.nn.Linear(4, 2).to(DEVICE)(torch.ones(3, 5, device=DEVICE))\n"


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    print(done.stderr)
    return done.stdout


def wheel(folder):
    output_of(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT, check=True)
    return next(folder.glob("torchtriage-*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_it_installs_without_torch_and_serves_another_python(source, tmp_path, warm_python):
    environment = tmp_path / "environment"
    output_of(sys.executable, "-m", "venv", "--without-pip", environment, check=True)
    pip = (*PIP, "--python", environment)
    output_of(*pip, "install", "--no-compile", source(tmp_path), check=True)
    assert not list(environment.glob("lib/*/site-packages/torch"))

    def cause(*arguments):
        command = (environment / "bin/torchtriage", arguments[0], "--json=-", "--html=page.html")
        report = output_of(
            *command, *arguments[1:], cwd=tmp_path, env={**os.environ, "PYTHONPATH": ""}
        )
        return json.loads(report)["findings"][0]["cause"]

    shutil.copy(EXAMPLES / "cassava.log", tmp_path)
    for device in ("cuda", "cpu"):
        (tmp_path / f"{device}_job.py").write_text(JOB.replace("DEVICE", repr(device)))
    assert cause("explain", "cassava.log") == "memory-held-elsewhere"
    assert cause("rehearse", warm_python, "cuda_job.py") == "shape-mismatch"
    assert cause("run", warm_python, "cpu_job.py") == "shape-mismatch"
