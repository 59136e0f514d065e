"""Training methods, with one file for each method."""

from selfsup.models.algorithms.barlow_twins import BarlowTwins
from selfsup.models.algorithms.base import Algorithm, Update
from selfsup.models.algorithms.byol import BYOL
from selfsup.models.algorithms.classifier import Classifier
from selfsup.models.algorithms.dino import DINO
from selfsup.models.algorithms.dinov2 import DINOv2
from selfsup.models.algorithms.distill import Distill
from selfsup.models.algorithms.ibot import IBOT
from selfsup.models.algorithms.lejepa import LeJEPA
from selfsup.models.algorithms.mae import MAE
from selfsup.models.algorithms.moco import MoCo
from selfsup.models.algorithms.mocov3 import MoCoV3
from selfsup.models.algorithms.msn import MSN
from selfsup.models.algorithms.multi_crop import MultiCrop
from selfsup.models.algorithms.pic import PIC
from selfsup.models.algorithms.simclr import SimCLR
from selfsup.models.algorithms.simsiam import SimSiam
from selfsup.models.algorithms.supervised import Supervised
from selfsup.models.algorithms.swav import SwAV
from selfsup.models.algorithms.vicreg import VICReg

__all__ = [
    'BYOL',
    'DINO',
    'IBOT',
    'MAE',
    'MSN',
    'PIC',
    'Algorithm',
    'BarlowTwins',
    'Classifier',
    'DINOv2',
    'Distill',
    'LeJEPA',
    'MoCo',
    'MoCoV3',
    'MultiCrop',
    'SimCLR',
    'SimSiam',
    'Supervised',
    'SwAV',
    'Update',
    'VICReg',
]
