"""One method in each file."""

from selfsup.models.algorithms.base import Algorithm, Update
from selfsup.models.algorithms.msn import MSN

__all__ = ['MSN', 'Algorithm', 'Update']
