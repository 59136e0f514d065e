"""The benchmark job for timm: a plain inference loop in channels-last."""

import timm
import torch
from torch.utils.data import DataLoader

from contestants.loop import DEVICE
from contestants.trial import Result, Stopwatch, Trial


def embed(trial: Trial) -> Result:
    """Time feature extraction from start to end."""

    @torch.inference_mode()
    def loop() -> int:
        model = timm.create_model(trial.recipe, pretrained=True, num_classes=0)
        model = model.to(DEVICE, memory_format=torch.channels_last).eval()
        view = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        images = timm.data.ImageDataset(trial.data, transform=view)
        loader = DataLoader(images, trial.batch_size, num_workers=trial.workers)
        with torch.autocast(DEVICE.type, torch.bfloat16, trial.mixed_precision):
            return len(
                torch.cat(
                    [
                        model(x.to(DEVICE, memory_format=torch.channels_last)).cpu()
                        for x, _ in loader
                    ]
                )
            )

    return Stopwatch.time_job(loop)
