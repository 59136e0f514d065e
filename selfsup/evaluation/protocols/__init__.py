"""Evaluation protocols. A protocol's dataclass fields are its recipe's settings."""

from selfsup.evaluation.protocols.analyses import Masking, Saliency
from selfsup.evaluation.protocols.base import Protocol, Task
from selfsup.evaluation.protocols.finetune import FineTune
from selfsup.evaluation.protocols.knn import NearestNeighbours
from selfsup.evaluation.protocols.linear import Linear
from selfsup.evaluation.protocols.logistic import Logistic
from selfsup.evaluation.protocols.lowshot import LowShot

__all__ = [
    'FineTune',
    'Linear',
    'Logistic',
    'LowShot',
    'Masking',
    'NearestNeighbours',
    'Protocol',
    'Saliency',
    'Task',
]
