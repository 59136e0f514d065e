"""Adapters that give timm and mmpretrain networks the `Backbone` interface."""

import inspect
import logging
import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from selfsup.environment import prepare_mmpretrain
from selfsup.errors import UserError, check_choice
from selfsup.models.backbones.base import (
    Backbone,
    outputs_of_maps,
    outputs_of_patches,
    replace_hidden,
)
from selfsup.models.layers.drop_path import use_seeded_drop_path
from selfsup.registry import MODELS
from selfsup.structures import Mask

# timm's source files whose models can resize their positions.
_TIMM_VITS = [
    'vision_transformer',
    'vision_transformer_hybrid',
    'deit',
    'eva',
    'vitamin',
]


class TokenLayers(NamedTuple):
    """The layers of a plain ViT whose output tokens are read or changed by hooks.

    Attributes:
        positioned: Outputs the tokens after the position embeddings are added.
        last: Outputs the final tokens.
        prefix: The number of tokens, such as CLS, that come before the patches.
    """

    positioned: nn.Module
    last: nn.Module
    prefix: int


class Adapter(Backbone):
    """Base class that wraps another library's network as `self.network`.

    A plain ViT supports masks. It embeds all patches, and drops the masked ones after
    the position embeddings are added.

    Attributes:
        library: The library's name, which is also the prefix of the config's `type`.
        resizes_positions: Whether this is a ViT that takes images of any size.
    """

    can_join_passes = True
    library: str
    resizes_positions = False

    def __init__(self, network: nn.Module, in_channels: int) -> None:
        super().__init__()
        self.network: Any = network
        self.in_channels: int = in_channels
        self._grids: dict[tuple[int, int], tuple[int, int]] = {}
        use_seeded_drop_path(network)

    def to_config(self) -> dict[str, Any]:
        config = super().to_config()
        config['type'] = f'{self.library}.{config.pop("name")}'
        return config

    @abstractmethod
    def _token_layers(self) -> TokenLayers:
        """Return the layers where a plain ViT's tokens can be read and changed."""

    def _probe(self, function: Any, height: int, width: int) -> Any:
        """Call `function` on blank images, with no effect on BN statistics."""
        parameter = next(self.parameters())
        try:
            with self.evaluating():
                return function(parameter.new_zeros(2, self.in_channels, height, width))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f'{type(self.network).__name__} cannot take a {height}×{width} view: '
                f'{error}. Set its img_size, or use views of the size that it takes.'
            ) from error

    def _find_final_norm(self, *paths: str) -> None:
        """Set `final_norm` to the first of `paths` that is a LayerNorm, if any."""
        layers = dict(self.network.named_modules())
        found = (p for p in paths if isinstance(layers.get(p), nn.LayerNorm))
        self.final_norm = next((f'network.{path}' for path in found), None)

    @torch.no_grad()
    def check_size(self, height: int, width: int) -> None:
        self._probe(self, height, width)

    def prepare(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Check the sizes, and freeze the parameters that `forward` does not use."""
        # DDP would wait forever for the gradients of unused parameters.
        trainable = [p for p in self.parameters() if p.requires_grad]
        totals = [self._probe(self, *size).sum() for size in sizes]
        if not trainable:
            return
        gradients = torch.autograd.grad(totals, trainable, allow_unused=True)
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def extract(
        self, images: Tensor, outputs: Collection[str], mask: Mask | None = None
    ) -> dict[str, Any]:
        if not self.maskable or (mask is None and set(outputs) == {'pooled'}):
            return super().extract(images, outputs)
        layers, tokens = self._token_layers(), []
        hooks: list[Any] = [(layers.last, lambda *call: tokens.append(call[-1]))]
        if mask and mask.token is not None:
            hooks.append((self.network.patch_embed, partial(_replace_patches, mask)))
        elif mask:
            hooks.append(
                (layers.positioned, partial(_drop_patches, mask, layers.prefix))
            )
        with ExitStack() as stack:
            for layer, hook in hooks:
                stack.enter_context(layer.register_forward_hook(hook))
            pooled = self(images)
        grid = self.patch_grid(*images.shape[-2:])
        patches = tokens[-1][:, layers.prefix :]
        return dict(
            outputs_of_patches(patches, grid, self.patch_stride()), pooled=pooled
        )

    def patch_stride(self) -> int:
        layers = self.network.patch_embed.modules()
        return math.prod(x.stride[0] for x in layers if isinstance(x, nn.Conv2d))

    def blocks(self) -> list[nn.Module]:
        lists = nn.Sequential | nn.ModuleList
        stages = (m for m in self.network.children() if isinstance(m, lists))
        return [block for stage in stages for block in stage if any(block.children())]


class TimmBackbone(Adapter):
    """A timm model, built from `dict(type='timm.NAME', **options)`.

    The options are passed to `timm.create_model`. ViTs get `dynamic_img_size=True` by
    default, which changes neither their weights nor their features at `img_size`.
    """

    library = 'timm'

    def __init__(self, name: str, **options: Any) -> None:
        check_choice('timm model', name.split('.')[0], timm.list_models())
        if timm.models.is_model_in_modules(name, _TIMM_VITS):
            options.setdefault('dynamic_img_size', True)
        network: Any = timm.create_model(name, num_classes=0, **options)
        super().__init__(network, options.get('in_chans', 3))
        self.resizes_positions = bool(options.get('dynamic_img_size'))
        if self.resizes_positions:
            # This turns off timm's check for a multiple of the patch size. The rest of
            # the image is then ignored, as in `MaskedViT`.
            network.patch_embed.img_size = None
        self.out_channels = self.network.head_hidden_size
        vit_forward = timm.models.VisionTransformer.forward_features
        self.maskable = type(self.network).forward_features is vit_forward
        self._find_final_norm('fc_norm', 'head.norm', 'norm')

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def extract(
        self, images: Tensor, outputs: Collection[str], mask: Mask | None = None
    ) -> dict[str, Any]:
        needs_both = 'pooled' in outputs and len(outputs) > 1
        has_maps = hasattr(self.network, 'forward_intermediates')
        if self.maskable or not (needs_both and has_maps):
            return super().extract(images, outputs, mask)
        last, maps = self.network.forward_intermediates(images, norm=True)
        features = outputs_of_maps(self._keyed_maps(images, maps))
        return dict(features, pooled=self.network.forward_head(last))

    def feature_maps(self, images: Tensor) -> dict[int, Tensor]:
        if self.maskable:
            return self.extract(images, ['maps'])['maps']
        if not hasattr(self.network, 'forward_intermediates'):
            return super().feature_maps(images)
        maps = self.network.forward_intermediates(
            images, norm=True, intermediates_only=True
        )
        return self._keyed_maps(images, maps)

    def _keyed_maps(self, images: Tensor, maps: Sequence[Tensor]) -> dict[int, Tensor]:
        if self.resizes_positions:  # The image may end with a part of a patch.
            return {self.patch_stride(): maps[-1]}
        return _by_stride(images, maps)

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        embedding = self.network.patch_embed
        if not (self.resizes_positions and hasattr(embedding, 'backbone')):
            return embedding.dynamic_feat_size((height, width))
        # timm's formula rounds down, but a convolutional stem may round up.
        if (height, width) not in self._grids:
            self._grids[height, width] = self._probe(embedding, height, width).shape[
                1:3
            ]
        return self._grids[height, width]

    def patch_stride(self) -> int:
        embedding = self.network.patch_embed
        if hasattr(embedding, 'feat_ratio'):  # also right for a ResNet as the stem
            return embedding.feat_ratio()
        return super().patch_stride()

    def _token_layers(self) -> TokenLayers:
        vit = self.network
        return TokenLayers(vit.patch_drop, vit.norm, vit.num_prefix_tokens)


class MMPretrainBackbone(Adapter):
    """An mmpretrain backbone, built from `dict(type='mmpretrain.NAME', **options)`.

    The pooled feature is computed from the network's last output.
    """

    library = 'mmpretrain'

    def __init__(self, name: str, **options: Any) -> None:
        prepare_mmpretrain()
        from mmpretrain.models import VisionTransformer

        if 'Pretrained' in str(options.get('init_cfg')):
            raise UserError(
                "MMEngine's Pretrained init is not supported: it skips weights that "
                'do not match, and can run code from the file. Pass --init instead of '
                'init_cfg.'
            )
        if options.get('with_cp'):
            raise UserError(
                'with_cp is not supported, because it would update the BN statistics '
                'twice. Use micro_batch instead.'
            )
        network = MODELS.build(dict(options, type=f'mmpretrain.{name}'))
        logging.disable(logging.INFO)  # It prints two lines for each parameter.
        try:
            network.init_weights()
        finally:
            logging.disable(logging.NOTSET)
        super().__init__(network, options.get('in_channels', 3))
        # Backbones for masked image modelling mask by default, and then return indices
        # as their last output. Passing None for these arguments turns masking off.
        arguments = inspect.signature(network.forward).parameters
        self._no_mask_kwargs = dict.fromkeys(arguments.keys() & {'mask', 'importance'})
        size = options.get('img_size', 224)
        size = (size, size) if isinstance(size, int) else size
        with torch.no_grad():
            self.out_channels = self._probe(self, *size).shape[1]
        self.resizes_positions = isinstance(network, VisionTransformer)
        is_plain_vit = type(network).forward is VisionTransformer.forward
        self.maskable = is_plain_vit and network.out_type != 'featmap'
        self._find_final_norm('ln2', 'ln1')

    def _pool(self, output: Any) -> Tensor:
        if not isinstance(output, Tensor):  # networks with two tokens or two paths
            return torch.cat([self._pool(part) for part in output], dim=1)
        if output.ndim == 3 and hasattr(self.network, 'out_type'):  # (N, tokens, C)
            return output.mean(1)
        return output.flatten(2).mean(2) if output.ndim > 2 else output

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.network(images, **self._no_mask_kwargs)
        return self._pool(outputs if isinstance(outputs, Tensor) else outputs[-1])

    def feature_maps(self, images: Tensor) -> dict[int, Tensor]:
        outputs = self.network(images, **self._no_mask_kwargs)
        if not all(isinstance(x, Tensor) and x.ndim == 4 for x in outputs):
            return super().feature_maps(images)
        return _by_stride(images, outputs)

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        if (height, width) not in self._grids:
            _, grid = self._probe(self.network.patch_embed, height, width)
            self._grids[height, width] = tuple(grid)
        return self._grids[height, width]

    def _token_layers(self) -> TokenLayers:
        vit = self.network
        last = vit.ln1 if vit.final_norm else vit.layers[-1]
        return TokenLayers(vit.drop_after_pos, last, vit.num_extra_tokens)


def _drop_patches(
    mask: Mask, prefix: int, layer: nn.Module, inputs: Any, tokens: Tensor
) -> Tensor:
    """Forward hook that keeps only the prefix tokens and the visible patches."""
    assert mask.kept is not None
    kept = tokens[:, prefix:].take_along_dim(mask.kept[..., None], dim=1)
    return torch.cat([tokens[:, :prefix], kept], dim=1)


def _replace_patches(mask: Mask, layer: nn.Module, inputs: Any, output: Any) -> Any:
    """Forward hook that replaces the masked patches with the mask token."""
    if isinstance(output, tuple):  # mmpretrain's layer also returns the grid.
        return replace_hidden(output[0], mask), *output[1:]
    return replace_hidden(output.flatten(1, -2), mask).view(output.shape)


def _by_stride(images: Tensor, maps: Sequence[Tensor]) -> dict[int, Tensor]:
    return {round(images.shape[-1] / x.shape[-1]): x for x in maps}


ADAPTERS = {'timm': TimmBackbone, 'mmpretrain': MMPretrainBackbone}
