"""What every writer returns, and what writers ask of a backbone."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfsup.checkpoints.formats.state_dict import State
from selfsup.errors import UserError
from selfsup.models.backbones import Backbone, MaskedViT, ResNet
from selfsup.models.encoder import Encoder

METADATA_KEY = '#selfsup'
_ONLY_THESE = 'The onnx and selfsup formats take any backbone.'


@dataclass(frozen=True)
class Export:
    """How the target library loads a file that has been written.

    Attributes:
        lines: Python that loads `path` strictly and turns `images` into `features`.
            They are shown to the user, and they are what the check runs.
        expected: Gives those features from our backbone. By default the pooled ones.
        any_size: Whether the target takes images of other sizes as we do.
    """

    lines: list[str]
    expected: Callable[[Tensor], Tensor] | None = None
    any_size: bool = True


def plain(encoder: Encoder, target: str) -> ResNet | MaskedViT:
    """Return the backbone, if it is a ResNet or a ViT that other libraries have."""
    backbone = encoder.backbone
    if type(backbone) not in (ResNet, MaskedViT):
        refuse(target, encoder.config['type'])
    assert isinstance(backbone, ResNet | MaskedViT)
    if isinstance(backbone, MaskedViT) and backbone.has_conv_stem:
        refuse(target, 'ViT with a convolutional stem')
    if isinstance(backbone, ResNet) and backbone.style == 'haiku':
        refuse(target, "ResNet with Haiku's SAME padding, so its features would differ")
    if isinstance(backbone, ResNet) and target not in ('torchvision', 'timm'):
        usual = backbone.stem_padding == backbone.conv1.kernel_size[0] // 2
        refuse(target, 'ResNet with this stem padding', unless=usual)
    return backbone


def refuse(target: str, what: str, unless: bool = False) -> None:
    if not unless:
        raise UserError(f'{target} has no {what}. {_ONLY_THESE}')


def state_of(backbone: Backbone) -> State:
    return {k: v.contiguous().clone() for k, v in backbone.state_dict().items()}


def save_state_dict(state: State, encoder: Encoder, path: Path) -> None:
    """Save a bare state dict, with what its tensors do not show in its metadata."""
    backbone, about = encoder.backbone, dict(preprocess=asdict(encoder.preprocessing))
    known: dict[str, Any] = {}
    if isinstance(backbone, MaskedViT):
        known = dict(num_heads=backbone.arch.num_heads, norm_eps=backbone.norm_eps)
        known['pool'] = backbone.pool
    elif isinstance(backbone, ResNet):
        known = dict(stem_padding=backbone.stem_padding)
    described: Any = OrderedDict(state)
    # torch keeps this attribute, and loads by the entries that name modules.
    described._metadata = {METADATA_KEY: about | known}
    torch.save(described, path)


def last_map(backbone: Backbone) -> Callable[[Tensor], Tensor]:
    return lambda images: max(backbone.feature_maps(images).items())[1]


def pooling(vit: MaskedViT) -> str:
    """Return the code that takes our feature from (N, tokens, D)."""
    return '[:, 0]' if vit.pool == 'cls' else '.mean(1)'


def call(function: str, *first: str, **options: Any) -> str:
    """Write a call. `first` are code; `options` are values, and stay values."""
    arguments = [*first, *(f'{key}={value!r}' for key, value in options.items())]
    if not all(key.isidentifier() for key in options):
        raise UserError(f"The backbone's options {list(options)} are not all names.")
    return f'{function}({", ".join(arguments)})'


def small_stem(resnet: ResNet) -> list[str]:
    """Return the lines that give a torchvision-like `model` this ResNet's stem."""
    kernel, stride = (3, 1) if resnet.cifar_stem else (7, 2)
    sizes = f'{resnet.in_channels}, 64, {kernel}, {stride}, {resnet.stem_padding}'
    lines = [f'model.conv1 = torch.nn.Conv2d({sizes}, bias=False)']
    if resnet.cifar_stem:
        return [*lines, 'model.maxpool = torch.nn.Identity()']
    return lines if resnet.in_channels != 3 or resnet.stem_padding != 3 else []
