"""Faster R-CNN with a ResNet-50 feature pyramid, trained and evaluated on COCO-sized pictures.

The weights are random and the data is synthetic, so nothing is downloaded. Pictures differ in size
and in their number of boxes. Needs torchvision.
"""

import argparse
import math
import random

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.ops import box_iou

CLASSES = 91  # the first is the background
SIZES = ((480, 640), (427, 640), (640, 480), (375, 500))


class Scenes(Dataset):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        height, width = random.choice(SIZES)
        count = random.randint(1, 14)
        half = torch.tensor([width, height]) / 2
        top_left = torch.rand(count, 2) * half
        bottom_right = top_left + (0.1 + 0.9 * torch.rand(count, 2)) * half
        target = {
            "boxes": torch.cat([top_left, bottom_right], dim=1),
            "labels": torch.randint(1, CLASSES, (count,)),
        }
        return torch.rand(3, height, width), target


def as_lists(examples: list[tuple[Tensor, dict[str, Tensor]]]) -> tuple[tuple, ...]:
    return tuple(zip(*examples, strict=True))


def train_one_epoch(
    model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer, device: torch.device
) -> float:
    model.train()
    total = 0.0
    for images, targets in loader:
        images = [image.to(device) for image in images]
        targets = [{name: part.to(device) for name, part in target.items()} for target in targets]
        loss = sum(model(images, targets).values())
        total += loss.item()
        if not math.isfinite(total):
            raise SystemExit(f"The loss is {total}; stopping.")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return total / len(loader)


@torch.inference_mode()
def recall(model: nn.Module, loader: DataLoader, device: torch.device) -> float:
    """The share of true boxes that a confident detection of the right class overlaps."""
    model.eval()
    found = wanted = 0
    for images, targets in loader:
        detections = model([image.to(device) for image in images])
        for detection, target in zip(detections, targets, strict=True):
            confident = detection["scores"] > 0.5
            boxes, labels = (detection[name][confident].cpu() for name in ("boxes", "labels"))
            hits = (box_iou(target["boxes"], boxes) > 0.5) & (target["labels"][:, None] == labels)
            found += hits.any(dim=1).sum().item()
            wanted += len(target["boxes"])
    return found / wanted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=26)
    parser.add_argument("--images", type=int, default=117_266, help="to train on")
    args = parser.parse_args()

    options = {"num_workers": 2, "collate_fn": as_lists}
    training = DataLoader(Scenes(args.images), batch_size=args.batch_size, shuffle=True, **options)
    validation = DataLoader(Scenes(min(5000, args.images)), batch_size=1, **options)

    device = torch.device("cuda")
    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=CLASSES)
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0025, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[16, 22])

    for epoch in range(args.epochs):
        loss = train_one_epoch(model, training, optimizer, device)
        scheduler.step()
        print(f"epoch {epoch}: loss {loss:.4f}, recall {recall(model, validation, device):.3f}")
        torch.save({"model": model.state_dict(), "epoch": epoch}, "faster_rcnn.pth")


if __name__ == "__main__":
    main()
