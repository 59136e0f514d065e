"""The loop that one would write with timm, with its defaults."""

import timm
import torch
from torch.utils.data import DataLoader

from contestants.loop import DEVICE
from contestants.trial import Result, Stopwatch, Trial


def embed(trial: Trial) -> Result:
    @torch.inference_mode()
    def loop() -> int:
        model = timm.create_model(trial.recipe, pretrained=True, num_classes=0)
        model = model.to(DEVICE).eval()
        view = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        images = timm.data.ImageDataset(trial.data, transform=view)
        loader = DataLoader(images, trial.batch_size, num_workers=trial.workers)
        with torch.autocast(DEVICE.type, torch.bfloat16, trial.mixed_precision):
            return len(torch.cat([model(x.to(DEVICE)).cpu() for x, _ in loader]))

    return Stopwatch.whole(loop)
