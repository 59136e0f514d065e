"""A plain PyTorch data loader and training loop for the other libraries' models."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from contestants.trial import Result, Stopwatch, Trial

DEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')


def endless_loader(dataset: Dataset, trial: Trial, **options: Any) -> DataLoader:
    """Return an endless loader, so that a small dataset never restarts workers."""
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**9)
    pinned = DEVICE.type == 'cuda' and trial.job == 'train'
    return DataLoader(
        dataset,
        trial.batch_size,
        sampler=sampler,
        num_workers=trial.workers,
        pin_memory=pinned,
        **options,
    )


def time_training(
    trial: Trial,
    loader: DataLoader,
    loss: Callable[[Any], Tensor],
    optimizer: torch.optim.Optimizer,
) -> Result:
    """Time a training loop. `loss` maps a batch from `loader` to a scalar loss."""
    torch.backends.cudnn.benchmark = True

    def steps() -> Iterator[None]:
        for batch in loader:
            with torch.autocast(DEVICE.type, torch.bfloat16, trial.mixed_precision):
                value = loss(batch)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return Stopwatch(trial).time(steps())


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that require gradients."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
