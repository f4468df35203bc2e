"""What MicroBatcher adds to a training step whose batch fits. The target is at most 2%.

Plain and wrapped steps alternate on one model, and the figure is the median of the pairs' ratios of
CPU time. A second pairing of plain against plain shows the noise.
"""

import runpy
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from torchtriage import MicroBatcher

TARGET = 1.02
SECONDS_A_MODEL = 20


def models():
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU())]
    yield "MLP, 4 x 512, batch 256", nn.Sequential(*layers), torch.randn(256, 512)
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(32 * 128, 10))
    yield "Transformer, 4 x 128, batch 16", encoder, torch.randn(16, 32, 128)
    regnet = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "cifar.py"))["RegNetX"]
    yield "RegNetX-200MF, batch 8", regnet(), torch.randn(8, 3, 32, 32)


def measure(model, inputs):
    """The plain step's seconds, the wrapped step's ratio to it, and another plain step's."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    batcher, batch = MicroBatcher(model), [inputs, torch.randint(10, (len(inputs),))]

    def loss_of(piece):
        return cross_entropy(model(piece[0]), piece[1])

    def seconds(wrapped):
        start = time.process_time()
        optimizer.zero_grad()
        if wrapped:
            batcher.backward(loss_of, batch)
        else:
            loss_of(batch).backward()
        optimizer.step()
        return time.process_time() - start

    rounds, end = [], time.monotonic() + SECONDS_A_MODEL
    while time.monotonic() < end or len(rounds) < 9:
        order = [(len(rounds) + turn) % 3 for turn in range(3)]
        taken = {kind: seconds(wrapped=kind == 1) for kind in order}
        rounds.append((taken[0], taken[1] / taken[0], taken[2] / taken[0]))
    return [statistics.median(column) for column in zip(*rounds[2:], strict=True)]


def main():
    torch.set_num_threads(1)
    ratios = []
    for name, model, inputs in models():
        plain, ratio, noise = measure(model, inputs)
        ratios.append(ratio)
        print(f"{name}: {plain * 1e3:.0f} ms, {ratio - 1:+.1%} (plain again: {noise - 1:+.1%})")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
