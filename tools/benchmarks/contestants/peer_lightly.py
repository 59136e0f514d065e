"""The benchmark jobs for lightly, built from its components as in its examples."""

import copy
from collections.abc import Callable

import torch
import torchvision
from lightly import loss as losses
from lightly import transforms
from lightly.data import LightlyDataset
from lightly.models import modules, utils
from lightly.utils.lars import LARS
from torch import Tensor, nn
from torch.utils.data import DataLoader

from contestants.loop import DEVICE, endless_loader, time_training, trained_parameters
from contestants.trial import Result, Stopwatch, Trial


def _transform(recipe: str) -> Callable:
    if recipe.endswith('cifar'):  # SimSiam's CIFAR views, which our BYOL uses too
        return transforms.SimSiamTransform(input_size=32, gaussian_blur=0)
    by_method = dict(
        msn=transforms.MSNTransform,
        byol=transforms.BYOLTransform,
        simsiam=transforms.SimSiamTransform,
    )
    return by_method[recipe.split('/')[0]]()


def _loader(trial: Trial) -> DataLoader:
    dataset = LightlyDataset(trial.data, transform=_transform(trial.recipe))
    return endless_loader(dataset, trial)


def views(trial: Trial) -> Result:
    """Time loading and augmenting images, without a model."""
    return Stopwatch(trial).time(_loader(trial))


class MSN(nn.Module):
    """MSN as in lightly's example. `forward` returns the loss.

    It also masks the focal views and does not train the prototypes, so it does less
    work per image than the paper's recipe.
    """

    def __init__(self, recipe: str) -> None:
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
        """Return AdamW for the trainable parameters."""
        return torch.optim.AdamW(trained_parameters(self), lr=1.5e-4)


def _resnet(recipe: str) -> tuple[nn.Module, int]:
    if recipe.endswith('cifar'):
        resnet = torchvision.models.resnet18()
        resnet.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        resnet.maxpool = nn.Identity()
    else:
        resnet = torchvision.models.resnet50()
    width, resnet.fc = resnet.fc.in_features, nn.Identity()
    return resnet, width


class BYOL(nn.Module):
    """BYOL as in lightly's example. `forward` returns the loss."""

    def __init__(self, recipe: str) -> None:
        super().__init__()
        resnet, width = _resnet(recipe)
        self.student = nn.Sequential(resnet, modules.BYOLProjectionHead(width))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.predictor = modules.BYOLPredictionHead()
        self.criterion = losses.NegativeCosineSimilarity()

    def forward(self, crops: list[Tensor]) -> Tensor:
        utils.update_momentum(self.student, self.teacher, 0.996)
        p1, p2 = (self.predictor(self.student(crop)) for crop in crops)
        z1, z2 = map(self.teacher, crops)
        return (self.criterion(p1, z2) + self.criterion(p2, z1)) / 2

    def optimizer(self) -> torch.optim.Optimizer:
        """Return LARS for the trainable parameters."""
        return LARS(trained_parameters(self), lr=0.01, momentum=0.9, weight_decay=1e-6)


class SimSiam(nn.Module):
    """SimSiam as in lightly's example. `forward` returns the loss."""

    def __init__(self, recipe: str) -> None:
        super().__init__()
        resnet, width = _resnet(recipe)
        projector = modules.SimSiamProjectionHead(width)
        if recipe.endswith('cifar'):  # the paper's two layers
            del projector.layers[3:6]
        self.encoder = nn.Sequential(resnet, projector)
        self.predictor = modules.SimSiamPredictionHead()
        self.criterion = losses.NegativeCosineSimilarity()

    def forward(self, crops: list[Tensor]) -> Tensor:
        z1, z2 = map(self.encoder, crops)
        p1, p2 = map(self.predictor, (z1, z2))
        return (self.criterion(p1, z2.detach()) + self.criterion(p2, z1.detach())) / 2

    def optimizer(self) -> torch.optim.Optimizer:
        """Return SGD with momentum for all parameters."""
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)


def train(trial: Trial) -> Result:
    """Time the training steps of the recipe's method."""
    method = dict(msn=MSN, byol=BYOL, simsiam=SimSiam)[trial.recipe.split('/')[0]]
    model = method(trial.recipe).to(DEVICE)

    def loss(batch: list) -> Tensor:
        return model([crop.to(DEVICE, non_blocking=True) for crop in batch[0]])

    return time_training(trial, _loader(trial), loss, model.optimizer())
