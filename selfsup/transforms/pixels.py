"""Colour operations on H×W×C images: uint8 RGB, or float32 in [0, 1] with any C.

Every operation clips its result to the valid range. Offsets and means are on a scale of
0 to 1 for both dtypes. For images that are not RGB, grey is the mean of the channels.
"""

from functools import cache

import cv2
import numpy as np


@cache
def grey_weights(channels: int) -> np.ndarray:
    """Return the (C,) weights that convert a pixel to grey: luma for RGB."""
    if channels == 3:
        return np.array([0.2989, 0.587, 0.114])
    return np.full(channels, 1 / channels)


@cache
def _identity_and_grey(channels: int) -> tuple[np.ndarray, np.ndarray]:
    return np.eye(channels), np.tile(grey_weights(channels), (channels, 1))


def channel_means(image: np.ndarray) -> np.ndarray:
    """Return the (C,) mean of each channel, on a scale of 0 to 1."""
    if image.dtype == np.uint8:
        return np.array(cv2.mean(image)[:3]) / 255
    return image.mean((0, 1), dtype=np.float64)


def scale(image: np.ndarray, gain: float, offset: float = 0.0) -> np.ndarray:
    """Return gain·x + offset."""
    if image.dtype == np.uint8:
        return cv2.addWeighted(image, gain, image, 0, offset * 255)
    return (image * gain + offset).clip(0, 1)


def scale_channels(image: np.ndarray, gain: float, offsets: np.ndarray) -> np.ndarray:
    """Return gain·x + offsets, with one offset for each channel."""
    if image.dtype == np.uint8:
        red, green, blue = (offsets * 255).tolist()
        rows = [[gain, 0, 0, red], [0, gain, 0, green], [0, 0, gain, blue]]
        return cv2.transform(image, np.array(rows))
    return (image * gain + offsets.astype(np.float32)).clip(0, 1)


def blend_with_grey(image: np.ndarray, factor: float) -> np.ndarray:
    """Return grey + factor·(x − grey)."""
    identity, grey = _identity_and_grey(image.shape[2])
    matrix = factor * identity + (1 - factor) * grey
    if image.dtype == np.uint8:
        return cv2.transform(image, matrix)
    return (image @ matrix.T.astype(np.float32)).clip(0, 1)


def scale_hsv_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the saturation, (max − min) / max, by `factor` and cap it at 1.

    The hue and the value (the largest channel) do not change.
    """
    if image.dtype == np.uint8 and factor <= 1:  # Nothing can clip, so just blend.
        red, green, blue = cv2.split(image)
        white = cv2.cvtColor(cv2.max(cv2.max(red, green), blue), cv2.COLOR_GRAY2RGB)
        return cv2.addWeighted(image, factor, white, 1 - factor, 0)
    if image.dtype == np.uint8:
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
        hsv = cv2.transform(hsv, np.diag([1, factor, 1]))
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
    top = image.max(2, keepdims=True)
    chroma = np.maximum(top - image.min(2, keepdims=True), 1e-12)
    return top - (top - image) * np.minimum(factor, top / chroma)


def shift_hue(image: np.ndarray, turns: float) -> np.ndarray:
    """Rotate the HSV hue by `turns`, a fraction of the full colour circle.

    Images that are not RGB have no hue and are returned unchanged.
    """
    if image.shape[2] != 3:
        return image
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    if image.dtype == np.uint8:
        # uint8 addition wraps. Add to full rows: a strided channel does not vectorise.
        row = bytes([round(turns * 256) % 256, 0, 0]) * image.shape[1]
        rows = hsv.reshape(len(hsv), -1)
        rows += np.frombuffer(row, np.uint8)
    else:
        hsv[..., 0] = (hsv[..., 0] + turns * 360) % 360
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def solarize(image: np.ndarray) -> np.ndarray:
    """Invert the values at or above half of the maximum (255, or 1 for floats)."""
    return np.minimum(image, (255 if image.dtype == np.uint8 else 1) - image)
