"""What every backbone gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor, nn

from selfsup.errors import UserError
from selfsup.models.layers.batch_norm import batch_norms


class Backbone(nn.Module, ABC):
    """Maps normalised (N, C, H, W) images to features. It initialises itself.

    Attributes:
        in_channels: If it is set, the data is checked against it.
        out_channels: The width of the pooled feature.
        maskable: Whether it has `count_patches` and `forward_kept`.
        final_norm: The path of the norm layer after its last block, if it has one.
        norm_eval: Whether BN keeps, and uses, its stored statistics in training too.
        can_join_passes: Whether only its BN layers mix samples, and get them in order
            along the first axis. Two views may then share a pass on several ranks.
        can_recompute_blocks: Whether it obeys `recompute_blocks`.
        recompute_blocks: Whether to keep only each block's input for the backward
            pass. The engine sets it when one BN group would not fit in memory.
    """

    in_channels: int | None = None
    out_channels: int
    maskable = False
    final_norm: str | None = None
    norm_eval = False
    can_join_passes = False
    can_recompute_blocks = False
    recompute_blocks = False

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

    def check_channels(self, channels: int) -> None:
        if (self.in_channels or channels) != channels:
            raise UserError(
                f'The backbone takes {self.in_channels} channel(s), and '
                f'preprocess.mean and preprocess.std have {channels}.'
            )

    def check_size(self, height: int, width: int) -> None:
        """Refuse images of a size that it cannot take."""

    def prepare(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Get ready for training on views of these sizes."""
        for size in sizes:
            self.check_size(*size)

    def blocks(self) -> list[nn.Module]:
        """List the repeated parts, for layer decay, sharding and compiling."""
        return []

    def compiled_parts(self) -> list[nn.Module]:
        """List the modules that the engine compiles, one by one."""
        return self.blocks()

    def train(self, mode: bool = True) -> 'Backbone':
        super().train(mode)
        for layer in batch_norms(self) if self.norm_eval else ():
            layer.eval()
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Be in eval mode for a while, which leaves BN's statistics alone."""
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    def skip_final_norm(self) -> AbstractContextManager:
        """Give features from before the final norm, until the result is exited."""
        if self.final_norm is None:
            return nullcontext()
        layer = self.get_submodule(self.final_norm)
        return layer.register_forward_hook(lambda _, inputs, output: inputs[0])

    def layers_above(self) -> dict[str, int]:
        """Count, for each parameter, the steps of a layer-wise decay from the head.

        What follows the last block counts as the head, and what precedes the first as
        one more layer.
        """
        blocks = self.blocks()
        if not blocks:
            raise UserError(f'{type(self).__name__} has no blocks for layer_decay.')
        depths = {p: n for n, b in enumerate(blocks, 1) for p in b.parameters()}
        counts, depth = {}, 0
        for name, parameter in self.named_parameters():
            if parameter in depths:
                depth = depths[parameter]
            elif depth == len(blocks):
                depth += 1
            counts[name] = len(blocks) + 1 - depth
        return counts
