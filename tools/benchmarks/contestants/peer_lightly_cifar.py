"""Train with lightly's components and CIFAR-10 benchmark settings for a fixed time.

Usage: python -m contestants.peer_lightly_cifar METHOD DATA SECONDS WORKERS OUT.pth
"""

import copy
import math
import multiprocessing
import sys
import time
from pathlib import Path

import torch
from lightly import transforms
from lightly.data import LightlyDataset
from lightly.loss import NegativeCosineSimilarity
from lightly.models import modules, utils
from torch import nn
from torch.utils.data import DataLoader

import selfsup
from contestants.loop import DEVICE, trained_parameters
from selfsup.checkpoints.formats.selfsup import write_encoder

BATCH_SIZE, LR, WEIGHT_DECAY, MOMENTUM = 128, 0.06, 5e-4, 0.99


def parts(method: str, width: int) -> tuple[object, nn.Module, nn.Module]:
    """Return the transform, the projector and the predictor."""
    small = dict(input_size=32, gaussian_blur=0)
    if method == 'simsiam':
        projector = modules.SimSiamProjectionHead(width)
        del projector.layers[3:6]  # the paper's two layers
        return (
            transforms.SimSiamTransform(**small),
            projector,
            modules.SimSiamPredictionHead(),
        )
    views = (
        transforms.BYOLView1Transform(**small),
        transforms.BYOLView2Transform(**small),
    )
    heads = (
        modules.BYOLProjectionHead(width, 1024),
        modules.BYOLPredictionHead(256, 1024),
    )
    return transforms.BYOLTransform(*views), *heads


def train(method: str, data: str, seconds: float, workers: int, out: Path) -> float:
    """Train for `seconds`, save the backbone to `out`, and return the epochs done."""
    torch.manual_seed(0)
    encoder = selfsup.load(f'random:{method}/tiny')
    transform, projector, predictor = parts(method, encoder.out_channels)
    student = nn.Sequential(encoder.backbone, projector).train()
    model = nn.ModuleList([student, predictor]).to(DEVICE)
    teacher = copy.deepcopy(student).requires_grad_(False) if method == 'byol' else None
    optimizer = torch.optim.SGD(
        trained_parameters(model), LR, 0.9, weight_decay=WEIGHT_DECAY
    )
    images, distance = LightlyDataset(data, transform), NegativeCosineSimilarity()
    loader = DataLoader(images, BATCH_SIZE, True, num_workers=workers, drop_last=True)
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        for crops, *_ in loader:
            if (progress := (time.perf_counter() - start) / seconds) >= 1:
                break
            optimizer.param_groups[0]['lr'] = (
                LR * (1 + math.cos(math.pi * progress)) / 2
            )
            if teacher:
                utils.update_momentum(student, teacher, MOMENTUM)
            crops = [crop.to(DEVICE) for crop in crops]
            with torch.autocast(DEVICE.type, torch.bfloat16):
                z = [student(crop) for crop in crops]
                targets = map(teacher, crops) if teacher else (x.detach() for x in z)
                loss = sum(map(distance, map(predictor, z[::-1]), targets)) / 2
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
    encoder.preprocessing = encoder.preprocessing.changed(dict(resize=32, crop=32))
    write_encoder(encoder, out)
    return steps * BATCH_SIZE / len(images)


if __name__ == '__main__':
    # Like ours, the peers' workers are forked. Python's default is slower to start.
    multiprocessing.set_start_method('fork')
    method, data, seconds, workers, out = sys.argv[1:]
    print(train(method, data, float(seconds), int(workers), Path(out)))
