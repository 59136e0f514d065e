"""Build selfsup, custom, torchvision and mmcv transforms from their configs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfsup.errors import UserError, check_choice, construct, one_line
from selfsup.registry import TRANSFORMS, qualified_type
from selfsup.transforms.base import Results, map_pixels

Transform = Callable[[Results], Results]

# The engine converts and normalises the views itself, on the device.
_TORCHVISION_CONVERSIONS = frozenset(
    {
        'ConvertImageDtype',
        'Normalize',
        'PILToTensor',
        'ToDtype',
        'ToImage',
        'ToPILImage',
        'ToTensor',
    }
)
_TORCHVISION_COLOR = frozenset(
    {
        'ColorJitter',
        'GaussianBlur',
        'GaussianNoise',
        'JPEG',
        'RandomAdjustSharpness',
        'RandomAutocontrast',
        'RandomChannelPermutation',
        'RandomEqualize',
        'RandomGrayscale',
        'RandomInvert',
        'RandomPhotometricDistort',
        'RandomPosterize',
        'RandomSolarize',
    }
)


def build_transform(cfg: Any) -> Transform:
    """Build a callable on `results` from a config dict or a transform object."""
    transform = build_torchvision(cfg) if is_torchvision(cfg) else TRANSFORMS.build(cfg)
    library = type(transform).__module__.partition('.')[0]
    if library == 'torchvision':
        return TorchvisionTransform(transform)
    return BGRTransform(transform) if library in ('mmcv', 'mmpretrain') else transform


def is_torchvision(cfg: Any) -> bool:
    """Return whether `cfg` is a config with the type 'torchvision.NAME'."""
    name = qualified_type(cfg) if isinstance(cfg, Mapping) else None
    return str(name).startswith('torchvision.')


def build_torchvision(cfg: Mapping[str, Any], **defaults: Any) -> nn.Module:
    """Build a `torchvision.transforms.v2` transform from its config.

    Each of `defaults` is passed only if the transform accepts that argument.
    """
    from torchvision.transforms import InterpolationMode, v2  # slow to import

    name = qualified_type(cfg)
    check_choice('transform', name, [f'torchvision.{n}' for n in dir(v2) if n < 'a'])
    factory = getattr(v2, name.removeprefix('torchvision.'))
    accepted = inspect.signature(factory).parameters
    options = {key: value for key, value in defaults.items() if key in accepted}
    options |= {key: cfg[key] for key in cfg if key not in ('type', '_scope_')}
    if isinstance(mode := options.get('interpolation'), str):
        check_choice('interpolation', mode, [each.value for each in InterpolationMode])
        options['interpolation'] = InterpolationMode(mode)
    if 'transforms' in options:  # as in RandomApply and RandomChoice
        options['transforms'] = [
            build_torchvision(each, **defaults) if isinstance(each, Mapping) else each
            for each in options['transforms']
        ]
    return construct(factory, options, name)


def to_tensor(image: np.ndarray) -> Tensor:
    """Copy an H×W×C array into a C×H×W tensor."""
    return torch.from_numpy(image.copy()).permute(2, 0, 1)


def to_array(image: Tensor) -> np.ndarray:
    """Convert a C×H×W tensor to a contiguous H×W×C array."""
    return np.ascontiguousarray(image.numpy().transpose(1, 2, 0))


class TorchvisionTransform:
    """Wraps a torchvision transform so that it applies to `results['img']`."""

    def __init__(self, transform: Any) -> None:
        self.transform, self.name = transform, type(transform).__name__
        names = _leaf_names(transform)
        if conversions := names & _TORCHVISION_CONVERSIONS:
            raise UserError(
                f'Remove torchvision.{min(conversions)} from the transforms. Views are '
                'converted and normalised on the device, with preprocess.mean and '
                'preprocess.std.'
            )
        self.tracks_placement = names <= _TORCHVISION_COLOR

    def _apply(self, image: np.ndarray) -> np.ndarray:
        try:
            result = self.transform(to_tensor(image))
        except (RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f'torchvision.{self.name} failed on a {image.dtype} image of shape '
                f'{image.shape}: {one_line(error)}'
            ) from error
        if not isinstance(result, Tensor) or len(result) != image.shape[2]:
            raise UserError(
                f'torchvision.{self.name} must return one image with the '
                f'{image.shape[2]} channel(s) that it was given.'
            )
        return to_array(result)

    def __call__(self, results: Results) -> Results:
        results['img'] = map_pixels(self._apply, results['img'])
        return results


def _leaf_names(transform: Any) -> set[str]:
    """Return the class names of the innermost transforms in a nested transform."""
    if parts := getattr(transform, 'transforms', None):
        return {name for part in parts for name in _leaf_names(part)}
    return {type(transform).__name__}


class BGRTransform:
    """Wraps an mmcv or mmpretrain transform, which expects 8-bit BGR images."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def _swap_channels(self, results: Results) -> Results:
        if results['img'].dtype != np.uint8:
            raise UserError(
                f'{type(self.transform).__name__} must take and return 8-bit colour '
                "images. For other types, use selfsup's or torchvision's transforms."
            )
        results['img'] = results['img'][..., ::-1].copy()
        return results

    def __call__(self, results: Results) -> Results:
        return self._swap_channels(self.transform(self._swap_channels(results)))
