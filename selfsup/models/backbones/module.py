"""Use any `nn.Module` as a backbone."""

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

    The module may return (N, D) features, an (N, D, H, W) map, which is average-pooled,
    or a transformers output with a `pooler_output`. The classifier of a timm model is
    removed.

    Args:
        module: The network. It is called once here, to find the width of its features.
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
        """Run the module on blank images, without changing the BN statistics."""
        parameter = next(self.parameters(), torch.empty(0))
        images = parameter.new_zeros(2, self.in_channels or 3, height, width)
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
        if (channels := self._probe(height, width).shape[1]) != self.out_channels:
            raise UserError(
                f'{type(self.network).__name__} returns {channels} features at '
                f'{height}×{width} px but {self.out_channels} at another size. Add '
                'global pooling to its output.'
            )

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        if isinstance(output, Mapping):
            output = output.get('pooler_output')
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            raise UserError(
                f'{type(self.network).__name__} must return (N, D) features or an (N, '
                'D, H, W) map. Wrap it in a module that selects or pools its output.'
            )
        return output if output.ndim == 2 else output.mean((2, 3))
