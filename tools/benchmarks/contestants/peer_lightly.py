"""lightly's transforms, heads and losses, put together as its examples do."""

import copy

import torch
import torchvision
from lightly import loss as losses
from lightly import transforms
from lightly.data import LightlyDataset
from lightly.models import modules, utils
from torch import Tensor, nn
from torch.utils.data import DataLoader

from contestants.loop import DEVICE, endless_loader, time_training, trained_parameters
from contestants.trial import Result, Stopwatch, Trial

_TRANSFORMS = {'msn/vit_s': transforms.MSNTransform}


def _loader(trial: Trial) -> DataLoader:
    dataset = LightlyDataset(trial.data, transform=_TRANSFORMS[trial.recipe]())
    return endless_loader(dataset, trial)


def views(trial: Trial) -> Result:
    return Stopwatch(trial).time(_loader(trial))


class MSN(nn.Module):
    """Like lightly's example, it masks the focal views too and leaves the prototypes
    untrained, so it does less work for each image than the paper's recipe."""

    def __init__(self) -> None:
        super().__init__()
        vit = torchvision.models.VisionTransformer(224, 16, 12, 6, 384, 1536)
        backbone = modules.MaskedVisionTransformerTorchvision(vit=vit)
        self.student = nn.ModuleList([backbone, modules.heads.MSNProjectionHead(384)])
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.prototypes = nn.Buffer(torch.randn(1024, 256))
        self.criterion = losses.MSNLoss()

    def _anchor(self, images: Tensor) -> Tensor:
        size = (len(images), (images.shape[-1] // 16) ** 2)
        keep, _ = utils.random_token_mask(size, mask_ratio=0.15, device=images.device)
        return self.student[1](self.student[0](images=images, idx_keep=keep))

    def forward(self, crops: list[Tensor]) -> Tensor:
        utils.update_momentum(self.student, self.teacher, 0.996)
        target = self.teacher[1](self.teacher[0](images=crops[0]))
        anchors = [self._anchor(crops[1]), self._anchor(torch.cat(crops[2:]))]
        return self.criterion(torch.cat(anchors), target, self.prototypes)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(trained_parameters(self), lr=1.5e-4)


_MODELS = {'msn/vit_s': MSN}


def train(trial: Trial) -> Result:
    model = _MODELS[trial.recipe]().to(DEVICE)

    def loss(batch: list) -> Tensor:
        return model([crop.to(DEVICE, non_blocking=True) for crop in batch[0]])

    return time_training(trial, _loader(trial), loss, model.optimizer())
