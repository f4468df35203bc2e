"""The small programs that `calibrate.py` runs: `calibrate_models.py NAME [--autocast]`."""

import sys

import torch
import torchvision
from torch import nn


def attention():
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), (8, 512, 768)


MODELS = {
    "resnet50": lambda: (torchvision.models.resnet50(), (16, 3, 224, 224)),
    "vgg16": lambda: (torchvision.models.vgg16(), (16, 3, 224, 224)),
    "convnext": lambda: (torchvision.models.convnext_tiny(), (16, 3, 224, 224)),
    "mobilenet": lambda: (torchvision.models.mobilenet_v2(), (16, 3, 224, 224)),
    "attention": attention,
    "lstm": lambda: (nn.LSTM(512, 1024, 2, dropout=0.1), (200, 32, 512)),
    "gru": lambda: (nn.GRU(256, 512, 2, bidirectional=True), (200, 32, 256)),
}

if __name__ == "__main__":
    model, shape = MODELS[sys.argv[1]]()
    optimizer = torch.optim.Adam(model.cuda().parameters())
    for _ in range(100):
        with torch.autocast("cuda", enabled="--autocast" in sys.argv):
            output = model(torch.randn(shape).cuda())
            loss = (output[0] if isinstance(output, tuple) else output).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
