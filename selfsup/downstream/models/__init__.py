"""The tasks' networks, as algorithms for our runner."""

from selfsup.downstream.models.base import DenseTask
from selfsup.downstream.models.depth import DepthEstimator
from selfsup.downstream.models.detection import C4Detector, PyramidDetector
from selfsup.downstream.models.segmentation import FCN, PyramidSegmenter

__all__ = [
    'FCN',
    'C4Detector',
    'DenseTask',
    'DepthEstimator',
    'PyramidDetector',
    'PyramidSegmenter',
]
