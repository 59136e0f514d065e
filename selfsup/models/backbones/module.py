"""Any `nn.Module` as a backbone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.errors import UserError, check_instance, one_line
from selfsup.models.backbones.base import Backbone
from selfsup.models.layers.drop_path import use_seeded_drop_path
from selfsup.registry import MODELS


@MODELS.register_module()
class ModuleBackbone(Backbone):
    """Wraps a module that maps (N, C, H, W) images to features.

    The module may return (N, D) features, an (N, D, H, W) map, which is averaged, or a
    transformers output with a `pooler_output`. A timm model returns the input of its
    classifier.

    Args:
        module: It is called once here, to find the width of its features.
        in_channels, img_size: The shape of the images for that call.
    """

    def __init__(
        self, module: nn.Module, in_channels: int = 3, img_size: int = 224
    ) -> None:
        super().__init__()
        check_instance(module, nn.Module, 'torch.nn')
        self.network: Any = module
        self.in_channels = in_channels
        use_seeded_drop_path(module)
        if reset_classifier := getattr(module, 'reset_classifier', None):
            reset_classifier(0)
        self.out_channels = self._probe(img_size, img_size).shape[1]

    @torch.no_grad()
    def _probe(self, height: int, width: int) -> Tensor:
        like = next(self.parameters(), torch.empty(0))
        images = like.new_zeros(2, self.in_channels or 3, height, width)
        try:
            with self.evaluating():
                return self(images)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f'{type(self.network).__name__} cannot take images of shape '
                f'{tuple(images.shape)}: {one_line(error)} Wrap it as '
                'selfsup.models.ModuleBackbone(module, in_channels, img_size), and set '
                'preprocess.resize and preprocess.crop to that size.'
            ) from error

    def check_size(self, height: int, width: int) -> None:
        if (found := self._probe(height, width).shape[1]) != self.out_channels:
            raise UserError(
                f'{type(self.network).__name__} gives {found} features at {height}×'
                f'{width} px and {self.out_channels} at another size. Pool its output.'
            )

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        if isinstance(output, Mapping):
            output = output.get('pooler_output')
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            raise UserError(
                f'{type(self.network).__name__} must return (N, D) features or an '
                '(N, D, H, W) map. Wrap it in a module that selects or pools its output.'
            )
        return output if output.ndim == 2 else output.mean((2, 3))
