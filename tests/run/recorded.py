"""Runs jobs under `torchtriage run`, as a user would."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from torchtriage.diagnosis.recorded import diagnose_recording
from torchtriage.recorder.observations import observe_folder
from torchtriage.recorder.recording import Recording

RUN = [sys.executable, "-m", "torchtriage", "run", "--out", "recording", "--json", "report.json"]
PATIENCE = 90


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def best(self):
        finding = self.report["findings"][0]
        return finding["cause"], finding["confidence"]

    @property
    def warnings(self):
        return {warning["cause"]: warning["summary"] for warning in self.report["warnings"]}


def command(folder, script, python=sys.executable):
    (folder / "job.py").write_text(textwrap.dedent(script))
    return [*RUN, "--", python, "job.py"]


def run(folder, script, python=sys.executable, env=(), **options):
    return run_command(folder, command(folder, script, python), env, **options)


def run_command(folder, words, env=(), **options):
    done = subprocess.run(
        words,
        cwd=folder,
        env={**os.environ, **dict(env)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **options,
    )
    return Outcome(done.returncode, done.stdout, done.stderr, folder)


def start(folder, script, **options):
    """In a process group of its own. It returns when the job has printed a line."""
    job = subprocess.Popen(
        command(folder, script),
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )
    job.pid_of_script = int(job.stdout.readline())
    return job


def finish(job, folder):
    stdout, stderr = job.communicate("\n", timeout=PATIENCE)
    return Outcome(job.returncode, stdout, stderr, folder)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def records(folder, kind):
    return Recording(folder / "recording").of(kind)


def explained(folder):
    return diagnose_recording(observe_folder(folder))


def everything_in(folder):
    return "".join(path.read_text() for path in sorted(folder.rglob("*")) if path.is_file())
