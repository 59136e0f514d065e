"""The ways to score an encoder. Each protocol's fields are its recipe."""

from selfsup.protocols.analyses import Masking, Saliency
from selfsup.protocols.base import Protocol, Task
from selfsup.protocols.finetune import FineTune
from selfsup.protocols.knn import NearestNeighbours
from selfsup.protocols.linear import Linear
from selfsup.protocols.logistic import Logistic
from selfsup.protocols.lowshot import LowShot

PROTOCOLS: dict[str, type[Protocol]] = {
    'knn': NearestNeighbours,
    'linear': Linear,
    'logistic': Logistic,
    'lowshot': LowShot,
    'finetune': FineTune,
    'saliency': Saliency,
    'masking': Masking,
}

__all__ = ['PROTOCOLS', 'Protocol', 'Task']
