"""The result type and the helpers that all format writers use."""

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
_ANY_BACKBONE_HINT = 'The onnx and selfsup formats support any backbone.'


@dataclass(frozen=True)
class Export:
    """Describes how the target library loads an exported file.

    Attributes:
        lines: Python code that loads `path` strictly and computes `features` from
            `images`. It is shown to the user, and run to check the export.
        expected: Computes the same features with our backbone. None means the pooled
            features.
        any_size: Whether the target handles other image sizes the same way as we do.
    """

    lines: list[str]
    expected: Callable[[Tensor], Tensor] | None = None
    any_size: bool = True


def standard_backbone(encoder: Encoder, target: str) -> ResNet | MaskedViT:
    """Return the backbone, or raise if it is not a ResNet or ViT that `target` has."""
    backbone = encoder.backbone
    if type(backbone) not in (ResNet, MaskedViT):
        refuse(target, encoder.config['type'])
    assert isinstance(backbone, ResNet | MaskedViT)
    if isinstance(backbone, MaskedViT) and backbone.has_conv_stem:
        refuse(target, 'ViT with a convolutional stem')
    if isinstance(backbone, ResNet) and backbone.style == 'haiku':
        refuse(target, "ResNet with Haiku's SAME padding, so its features would differ")
    if isinstance(backbone, ResNet) and target not in ('torchvision', 'timm'):
        default_padding = backbone.stem_padding == backbone.conv1.kernel_size[0] // 2
        refuse(target, 'ResNet with this stem padding', unless=default_padding)
    return backbone


def refuse(target: str, what: str, unless: bool = False) -> None:
    """Raise a `UserError` that says `target` has no `what`, unless `unless` is true."""
    if not unless:
        raise UserError(f'{target} has no {what}. {_ANY_BACKBONE_HINT}')


def state_of(backbone: Backbone) -> State:
    """Return a copy of the backbone's state dict with contiguous tensors."""
    return {k: v.contiguous().clone() for k, v in backbone.state_dict().items()}


def save_state_dict(state: State, encoder: Encoder, path: Path) -> None:
    """Save a bare state dict, with the model's settings in its `_metadata`."""
    backbone, metadata = (
        encoder.backbone,
        dict(preprocess=asdict(encoder.preprocessing)),
    )
    options: dict[str, Any] = {}
    if isinstance(backbone, MaskedViT):
        options = dict(num_heads=backbone.arch.num_heads, norm_eps=backbone.norm_eps)
        options['pool'] = backbone.pool
    elif isinstance(backbone, ResNet):
        options = dict(stem_padding=backbone.stem_padding)
    annotated: Any = OrderedDict(state)
    # torch saves this attribute, and ignores entries that are not module names on load.
    annotated._metadata = {METADATA_KEY: metadata | options}
    torch.save(annotated, path)


def last_feature_map(backbone: Backbone) -> Callable[[Tensor], Tensor]:
    """Return a function that computes the feature map with the largest stride."""
    return lambda images: max(backbone.feature_maps(images).items())[1]


def pooling_code(vit: MaskedViT) -> str:
    """Return the code that pools (N, tokens, D) to (N, D) the way `vit` does."""
    return '[:, 0]' if vit.pool == 'cls' else '.mean(1)'


def format_call(function: str, *first: str, **options: Any) -> str:
    """Return the source code of a function call.

    Args:
        first: The leading arguments, as source code.
        options: Keyword arguments. They are written with `repr`, so a value cannot
            inject code.
    """
    arguments = [*first, *(f'{key}={value!r}' for key, value in options.items())]
    if not all(key.isidentifier() for key in options):
        raise UserError(
            "The names of the backbone's options must be Python identifiers, but they "
            f'are {list(options)}.'
        )
    return f'{function}({", ".join(arguments)})'


def stem_code(resnet: ResNet) -> list[str]:
    """Return the code that gives a torchvision-style `model` this ResNet's stem."""
    kernel, stride = (3, 1) if resnet.cifar_stem else (7, 2)
    sizes = f'{resnet.in_channels}, 64, {kernel}, {stride}, {resnet.stem_padding}'
    lines = [f'model.conv1 = torch.nn.Conv2d({sizes}, bias=False)']
    if resnet.cifar_stem:
        return [*lines, 'model.maxpool = torch.nn.Identity()']
    return lines if resnet.in_channels != 3 or resnet.stem_padding != 3 else []
