"""Methods built from lightly's components, as in its examples.

`forward` takes the list of crops and returns the loss.
"""

import copy

import timm
import torch
import torchvision
from lightly import loss as losses
from lightly.models import modules, utils
from lightly.models.modules import heads
from lightly.utils.lars import LARS
from torch import Tensor, nn

from contestants.loop import trained_parameters


class _WithLars(nn.Module):
    def optimizer(self) -> torch.optim.Optimizer:
        """Return LARS for the trainable parameters."""
        return LARS(trained_parameters(self), lr=0.01, momentum=0.9, weight_decay=1e-6)


class _WithAdamW(nn.Module):
    def optimizer(self) -> torch.optim.Optimizer:
        """Return AdamW for the trainable parameters."""
        return torch.optim.AdamW(trained_parameters(self), lr=1.5e-4)


class MSN(_WithAdamW):
    """MSN as in lightly's example.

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


def _resnet(recipe: str) -> tuple[nn.Module, int]:
    if recipe.endswith('cifar'):
        resnet = torchvision.models.resnet18()
        resnet.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        resnet.maxpool = nn.Identity()
    else:
        resnet = torchvision.models.resnet50()
    width, resnet.fc = resnet.fc.in_features, nn.Identity()
    return resnet, width


class BYOL(_WithLars):
    """BYOL as in lightly's example."""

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


class SimSiam(nn.Module):
    """SimSiam as in lightly's example."""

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


class Twins(_WithLars):
    """VICReg or Barlow Twins."""

    def __init__(self, recipe: str) -> None:
        super().__init__()
        resnet, width = _resnet(recipe)
        head, self.criterion = heads.BarlowTwinsProjectionHead, losses.BarlowTwinsLoss()
        if recipe.startswith('vicreg'):
            head, self.criterion = heads.VICRegProjectionHead, losses.VICRegLoss()
        self.encoder = nn.Sequential(resnet, head(width, 8192, 8192))

    def forward(self, crops: list[Tensor]) -> Tensor:
        return self.criterion(*map(self.encoder, crops))


class MoCoV3(_WithLars):
    """MoCo v3, for which lightly has the heads but no example."""

    def __init__(self, recipe: str) -> None:
        super().__init__()
        resnet, width = _resnet(recipe)
        projector = heads.MoCoProjectionHead(width, 4096, 256, batch_norm=True)
        self.student = nn.Sequential(resnet, projector)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.predictor = heads.BYOLPredictionHead()
        self.criterion = losses.NTXentLoss(temperature=1.0)

    def forward(self, crops: list[Tensor]) -> Tensor:
        utils.update_momentum(self.student, self.teacher, 0.99)
        q1, q2 = (self.predictor(self.student(crop)) for crop in crops)
        k1, k2 = map(self.teacher, crops)
        return self.criterion(q1, k2) + self.criterion(q2, k1)


class SwAV(_WithLars):
    """SwAV without a queue."""

    def __init__(self, recipe: str) -> None:
        super().__init__()
        resnet, width = _resnet(recipe)
        self.encoder = nn.Sequential(resnet, heads.SwaVProjectionHead(width))
        self.prototypes, self.criterion = heads.SwaVPrototypes(), losses.SwaVLoss()

    def forward(self, crops: list[Tensor]) -> Tensor:
        self.prototypes.normalize()
        embeddings = (nn.functional.normalize(self.encoder(crop)) for crop in crops)
        scores = [self.prototypes(z) for z in embeddings]
        return self.criterion(scores[:2], scores[2:])


def _timm_vit(**options: float | None) -> nn.Module:
    sizes = dict(dynamic_img_size=True, num_classes=0)
    return timm.create_model('vit_small_patch16_224', **sizes, **options)


class LeJEPA(_WithAdamW):
    """LeJEPA with a ViT-S."""

    def __init__(self, recipe: str) -> None:
        super().__init__()
        head = heads.LeJEPAProjectionHead(384, output_dim=512)
        self.encoder = nn.Sequential(_timm_vit(drop_path_rate=0.1), head)
        self.criterion = losses.LeJEPALoss()

    def forward(self, crops: list[Tensor]) -> Tensor:
        large, small = (
            self.encoder(torch.cat(same_size)).unflatten(0, (len(same_size), -1))
            for same_size in (crops[:2], crops[2:])
        )
        return self.criterion(local_proj=small, global_proj=large)


class IBOT(_WithAdamW):
    """iBOT or DINOv2 with a ViT-S, and one head for CLS and the masked patches."""

    def __init__(self, recipe: str) -> None:
        super().__init__()
        self.is_v2 = recipe.startswith('dinov2')
        vit = _timm_vit(init_values=1e-5 if self.is_v2 else None)
        backbone = modules.MaskedVisionTransformerTIMM(
            vit=vit, antialias=False, pos_embed_initialization='skip'
        )
        prototypes = 65536 if self.is_v2 else 8192
        self.student, self.teacher = (
            nn.ModuleList(
                [network, heads.DINOv2ProjectionHead(384, output_dim=prototypes)]
            )
            for network in (backbone, copy.deepcopy(backbone))
        )
        self.teacher.requires_grad_(False)
        utils.update_drop_path_rate(
            vit, *((0.3, 'uniform') if self.is_v2 else (0.1, 'linear'))
        )
        self.cls_loss = losses.DINOLoss(prototypes)
        self.patch_loss = losses.IBOTPatchLoss(prototypes)
        self.koleo = losses.KoLeoLoss()

    def forward(self, crops: list[Tensor]) -> Tensor:
        utils.update_momentum(self.student, self.teacher, 0.992)
        large, small = torch.cat(crops[:2]), torch.cat(crops[2:])
        blocks = utils.random_block_mask((len(large), 14, 14), device=large.device)
        mask = nn.functional.pad(blocks.flatten(1), (1, 0))
        (vit, head), (teacher_vit, teacher_head) = self.student, self.teacher
        targets, tokens = teacher_vit.encode(large), vit.encode(large, mask=mask)
        scores = head(torch.cat([tokens[:, 0], vit.encode(small)[:, 0]]))
        loss = self.cls_loss(
            teacher_head(targets[:, 0]).chunk(2), scores.chunk(len(crops))
        )
        loss += self.patch_loss(teacher_head(targets[mask]), head(tokens[mask]), blocks)
        if self.is_v2:
            loss += 0.1 * sum(map(self.koleo, tokens[:, 0].chunk(2)))
        return loss


METHODS = dict(
    msn=MSN,
    byol=BYOL,
    simsiam=SimSiam,
    vicreg=Twins,
    barlow_twins=Twins,
    mocov3=MoCoV3,
    swav=SwAV,
    lejepa=LeJEPA,
    ibot=IBOT,
    dinov2=IBOT,
)
