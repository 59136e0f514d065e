"""Networks and methods. Importing this package registers all of them."""

from selfsup.models import heads, necks
from selfsup.models.algorithms import Algorithm, Update
from selfsup.models.backbones import Backbone, ModuleBackbone
from selfsup.models.branch import Branch
from selfsup.models.encoder import Encoder
from selfsup.models.layers import Teacher

__all__ = [
    'Algorithm',
    'Backbone',
    'Branch',
    'Encoder',
    'ModuleBackbone',
    'Teacher',
    'Update',
    'heads',
    'necks',
]
