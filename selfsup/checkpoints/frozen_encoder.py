"""A network with fixed pretrained weights, such as a distillation teacher."""

import zlib
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.checkpoints.weights import Weights, read_weights
from selfsup.errors import UserError, check_count
from selfsup.models import Branch
from selfsup.registry import MODELS
from selfsup.structures import Mask, View
from selfsup.transforms import Preprocess

_USUAL_SIZE = 224
_MIN_AUTO_SIZE = 98  # Below this, a ViT has too few patches to teach well.


@MODELS.register_module()
class FrozenEncoder(Branch):
    """A `Branch` without a neck that stays in eval mode and gets no gradients.

    It takes the same views as the other branches, and converts them to the
    normalisation and input size that its own weights expect. `--init` does not change
    it. A checkpoint stores only a hash of its weights, and a resumed run must load
    weights with the same hash.

    Args:
        weights: The weights to load, in any form that `selfsup.load` accepts.
        branch: Which network of a run to load, as in `selfsup.load`.
        input_size: The size in pixels to which a view of the run's test size is
            resized. Other views are resized by the same factor. Defaults to the test
            crop size of the weights. 'auto' is the same, except that a run below 224 px
            limits it to its own size, or to 98 px if that is more.

    Attributes:
        out_channels: The width of the pooled feature.
    """

    frozen = True

    def __init__(
        self,
        weights: Weights,
        branch: str | None = None,
        input_size: int | str | None = None,
    ) -> None:
        encoder = read_weights(weights, branch)
        super().__init__(encoder.backbone, nn.Identity())
        self.requires_grad_(False).eval()
        self.drop_paths = []
        self.out_channels = encoder.out_channels
        self._source = encoder.source
        self._fingerprint = torch.tensor(list(bytes.fromhex(encoder.fingerprint())))
        self._preprocess = encoder.preprocessing
        if input_size not in (None, 'auto'):
            check_count("input_size, unless it is 'auto',", input_size)
        self._input_size: Any = input_size
        self.set_preprocess(self._preprocess)
        self.register_state_dict_post_hook(_drop_weights)
        self.register_load_state_dict_pre_hook(_add_own_weights)

    def set_preprocess(self, preprocess: Preprocess) -> None:
        """Set up the conversion from the run's normalisation and size to its own."""
        gain, offset = self._preprocess.conversion_from(preprocess)
        self.gain = nn.Buffer(gain[:, None, None], persistent=False)
        self.offset = nn.Buffer(offset[:, None, None], persistent=False)
        own, run = max(self._preprocess.shape), max(preprocess.shape)
        size = self._input_size or own
        if size == 'auto':
            size = own if run >= _USUAL_SIZE else min(own, max(run, _MIN_AUTO_SIZE))
        self._scale = size / run

    def train(self, mode: bool = True) -> 'FrozenEncoder':
        """Stay in eval mode, whatever `mode` is."""
        return super().train(False)

    @torch.no_grad()
    def _extract(
        self, view: View, outputs: Collection[str], mask: Mask | None
    ) -> dict[str, Any]:
        if mask and self._scale != 1:
            raise UserError(
                'A FrozenEncoder that resizes its views cannot take masks. Set its '
                'input_size to preprocess.crop.'
            )
        return super()._extract(view, outputs, mask)

    def _run_backbone(
        self,
        images: Tensor,
        outputs: Collection[str],
        mask: Mask | None,
        ids: Tensor | None,
    ) -> dict[str, Any]:
        def run(images: Tensor) -> dict[str, Any]:
            features = self.backbone.extract(self._converted(images), outputs, mask)
            return {name: features[name] for name in outputs}

        if self.cache is None or ids is None:
            return run(images)
        # A crop has one entry for each set of outputs.
        return self.cache(run, images, ids ^ zlib.crc32(str(outputs).encode()))

    def _converted(self, images: Tensor) -> Tensor:
        if self._scale != 1:
            size = [round(side * self._scale) for side in images.shape[-2:]]
            mode = self._preprocess.interpolation
            images = F.interpolate(images, size, mode=mode, antialias=True)
        return images * self.gain + self.offset

    def get_extra_state(self) -> Tensor:
        """Return the hash that checkpoints store instead of the weights."""
        return self._fingerprint

    def set_extra_state(self, state: Any) -> None:
        """Check that the stored hash matches the loaded weights."""
        if not torch.equal(state, self._fingerprint):
            raise UserError(
                f'The frozen weights in {self._source} are different from the ones '
                'that this run started with. Restore the original weights, or start a '
                'new run.'
            )


def _drop_weights(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Remove the frozen weights from a state dict that is being saved."""
    for key in [key for key in state if key.startswith(f'{prefix}backbone.')]:
        del state[key]


def _add_own_weights(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Add the frozen weights to a state dict, so that it loads strictly."""
    state.update(module.backbone.state_dict(prefix=f'{prefix}backbone.'))
