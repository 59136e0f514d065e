"""Training methods, with one file for each method."""

from selfsup.models.algorithms.base import Algorithm, Update
from selfsup.models.algorithms.byol import BYOL
from selfsup.models.algorithms.classifier import Classifier
from selfsup.models.algorithms.dino import DINO
from selfsup.models.algorithms.mae import MAE
from selfsup.models.algorithms.moco import MoCo
from selfsup.models.algorithms.msn import MSN
from selfsup.models.algorithms.pic import PIC
from selfsup.models.algorithms.simclr import SimCLR
from selfsup.models.algorithms.simsiam import SimSiam

__all__ = [
    'BYOL',
    'DINO',
    'MAE',
    'MSN',
    'PIC',
    'Algorithm',
    'Classifier',
    'MoCo',
    'SimCLR',
    'SimSiam',
    'Update',
]
