"""A ResNet without the ReLU in its stem, for weights that were trained with lightly."""

from functools import wraps
from typing import Any

from torch import Tensor, nn

from selfsup.models.backbones.resnet import ResNet
from selfsup.registry import MODELS


class _LinearStem(nn.Module):
    def forward(
        self, conv: nn.Module, norm: nn.Module, pool: nn.Module, images: Tensor
    ) -> Tensor:
        return pool(norm(conv(images)))


@MODELS.register_module()
class LinearStemResNet(ResNet):
    """A `ResNet` whose stem has no ReLU. It takes the same arguments.

    lightly's examples put the children of its CIFAR ResNet in an `nn.Sequential`, which
    leaves out that ReLU.
    """

    # Configs are checked against the signature, so it must stay visible.
    @wraps(ResNet.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stem: Any = _LinearStem()
