"""The models of the dense tasks, implemented as algorithms for `SelfSupRunner`."""

from selfsup.evaluation.transfer.models.base import DenseTask
from selfsup.evaluation.transfer.models.depth import DepthEstimator
from selfsup.evaluation.transfer.models.detection import C4Detector, PyramidDetector
from selfsup.evaluation.transfer.models.segmentation import FCN, PyramidSegmenter

__all__ = [
    'FCN',
    'C4Detector',
    'DenseTask',
    'DepthEstimator',
    'PyramidDetector',
    'PyramidSegmenter',
]
