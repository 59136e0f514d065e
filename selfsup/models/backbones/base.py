"""What every backbone gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn

from selfsup.errors import UserError


class Backbone(nn.Module, ABC):
    """Maps normalised (N, C, H, W) images to features. It initialises itself.

    Attributes:
        in_channels: If it is set, the data is checked against it.
        out_channels: The width of the pooled feature.
        maskable: Whether it has `count_patches` and `forward_kept`.
    """

    in_channels: int | None = None
    out_channels: int
    maskable = False

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Return the (N, out_channels) pooled feature, after the final norm."""

    def feature_maps(self, images: Tensor) -> dict[int, Tensor]:
        """Return (N, C, H/stride, W/stride) maps by their strides."""
        raise UserError(f'{type(self).__name__} gives no feature maps.')

    def count_patches(self, height: int, width: int) -> int:
        """Count the patches that an image of this size is cut into."""
        raise NotImplementedError

    def forward_kept(self, images: Tensor, keep: Tensor) -> Tensor:
        """Return the pooled feature from only the (N, K) patches, numbered by rows."""
        raise NotImplementedError

    def check_size(self, height: int, width: int) -> None:
        """Refuse images of a size that it cannot take."""

    def prepare(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Get ready for training on views of these sizes."""
        for size in sizes:
            self.check_size(*size)

    def blocks(self) -> list[nn.Module]:
        """List the repeated parts, which the engine compiles one by one."""
        return []
