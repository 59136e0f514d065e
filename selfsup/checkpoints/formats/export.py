"""The result type and the helpers that all format writers use."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from selfsup.checkpoints.formats.state_dict import State, without
from selfsup.errors import UserError
from selfsup.models.backbones import Backbone, MaskedViT, ResNet
from selfsup.models.backbones.vit import rope_periods
from selfsup.models.encoder import Encoder
from selfsup.sizes import Size

METADATA_KEY = '#selfsup'
# Each layer scale of a block, and the linear layer whose output it multiplies.
_SCALED_LAYERS = {'attn.gamma1': 'attn.proj', 'ffn.gamma2': 'ffn.layers.1'}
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
        only_size: The only image size for which it does, if it is known to fail
            or to compute other features at other sizes.
        output: The variable that `lines` compute, in place of `features`.
    """

    lines: list[str]
    expected: Callable[[Tensor], Tensor] | None = None
    any_size: bool = True
    only_size: Size | None = None
    output: str = 'features'


class LinearClassifier(NamedTuple):
    """A head to export: logits = features · `weight`ᵀ + `bias`."""

    weight: Tensor
    bias: Tensor
    classes: list[str]
    multi_label: bool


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


def check_classic_vit(vit: MaskedViT, target: str) -> None:
    """Raise if `vit` has a part that cannot be folded into the original ViT."""
    refuse(target, 'ViT with rotary positions', unless=vit.rope_base is None)
    refuse(target, 'ViT with registers', unless=not vit.num_registers)
    refuse(target, 'ViT with a SwiGLU MLP', unless=not vit.swiglu)


def vit_state(vit: MaskedViT, layer_scale: bool) -> State:
    """Return the ViT's state dict without its mask token and rotary periods.

    Args:
        layer_scale: Whether the target has layer scales. If so, missing ones are 1. If
            not, ours are folded into the linear layers before them.
    """
    state = without(state_of(vit), 'mask_token', 'rope_periods')
    for block in range(vit.arch.num_layers):
        for scale, linear in _SCALED_LAYERS.items():
            key = f'layers.{block}.{scale}.weight'
            factors = state.pop(key, torch.ones(vit.out_channels))
            if layer_scale:
                state[key] = factors
            else:
                state[f'layers.{block}.{linear}.weight'] *= factors[:, None]
                state[f'layers.{block}.{linear}.bias'] *= factors
    return state


def has_default_periods(vit: MaskedViT) -> bool:
    """Return whether a target that computes rotary periods from the base gets ours."""
    if vit.rope_base is None:
        return True
    return torch.allclose(vit.rope_periods, rope_periods(vit.arch, vit.rope_base))


def vit_patch_size(backbone: Backbone) -> int | None:
    """Return the patch size of a ViT that takes any image size, or else None."""
    if isinstance(backbone, MaskedViT) or getattr(backbone, 'resizes_positions', False):
        return backbone.patch_stride()
    return None


def fit_positions(encoder: Encoder) -> int:
    """Resize a ViT's position embeddings for the test view, and return its size."""
    size = encoder.preprocessing.square_side('This export of a ViT')
    if isinstance(vit := encoder.backbone, MaskedViT) and size != vit.img_size:
        vit.resize_to(size)
        encoder.config = dict(encoder.config, img_size=size)
    return size


def resizes_like(vit: MaskedViT, position_resize: str) -> bool:
    """Return whether `vit` agrees at all sizes with a target that has this resizing."""
    return vit.rope_base is not None or vit.position_resize == position_resize


def save_state_dict(state: State, encoder: Encoder, path: Path) -> None:
    """Save a bare state dict, with the model's settings in its `_metadata`."""
    backbone, metadata = (
        encoder.backbone,
        dict(preprocess=asdict(encoder.preprocessing)),
    )
    options: dict[str, Any] = {}
    if isinstance(backbone, MaskedViT):
        options = dict(num_heads=backbone.arch.num_heads, norm_eps=backbone.norm_eps)
        options |= dict(pool=backbone.pool, position_resize=backbone.position_resize)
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
    """Return the code that pools the (N, L, D) `tokens` to (N, D) as `vit` does."""
    patches = f'tokens[:, {1 + vit.num_registers}:]'
    if vit.pool == 'mean' and vit.num_registers:
        return f'torch.cat([tokens[:, :1], {patches}], 1).mean(1)'
    code = dict(cls='tokens[:, 0]', mean='tokens.mean(1)', patches=f'{patches}.mean(1)')
    return code[vit.pool]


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
