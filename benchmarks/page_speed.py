"""How long Chromium takes to open the page of a million-step recording, beside an empty page.

The target is two seconds. The job leaks, so that the page has its projection too.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from run_overhead import LONG_STEPS, TRIAGE, on_a_card

TARGET_SECONDS, ROUNDS = 2.0, 5
STEPS_A_LEAK = 1000


def job():
    import torch
    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

    optimizer, kept = on_a_card(), []
    (hook,) = hooks.values()
    for step in range(LONG_STEPS):
        if not step % STEPS_A_LEAK:
            kept.append(torch.empty(2**20, device="cuda"))
        hook(optimizer, (), {})


def seconds_to_open(browser, page, ready):
    tab = browser.new_page()
    start = time.perf_counter()
    tab.goto(page.as_uri())
    tab.wait_for_selector(ready)
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        recording, page, empty = (Path(folder, name) for name in ("run", "run.html", "empty.html"))
        empty.write_text("<h1>empty</h1>")
        command = [*TRIAGE, "run", "--out", recording, sys.executable, __file__, "job"]
        subprocess.run(command, check=True, capture_output=True)
        start = time.perf_counter()
        subprocess.check_output([*TRIAGE, "explain", recording, "--html", page])
        written = time.perf_counter() - start
        assert f"{LONG_STEPS:,} steps" in page.read_text(encoding="utf-8")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rounds = [
            (seconds_to_open(browser, page, "canvas"), seconds_to_open(browser, empty, "h1"))
            for _ in range(ROUNDS)
        ]
        opened, yardstick = map(statistics.median, zip(*rounds, strict=True))
        print(f"The page, {page.stat().st_size / 2**10:.0f} KiB, was written in {written:.2f} s")
    print(f"It opens in {opened:.2f} s, and an empty one in {yardstick:.2f} s")
    return int(opened > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(job() if sys.argv[1:] else main())
