"""Self-supervised image pretraining."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from selfsup.errors import UserError

if TYPE_CHECKING:
    from selfsup.apis.config import write_config
    from selfsup.apis.embed import embed
    from selfsup.apis.evaluate import evaluate
    from selfsup.apis.load import load
    from selfsup.apis.report import write_report
    from selfsup.apis.train import train

__version__ = '0.1.0'
__all__ = [
    'UserError',
    'embed',
    'evaluate',
    'load',
    'train',
    'write_config',
    'write_report',
]

_VERB_MODULES = {
    'embed': 'embed',
    'evaluate': 'evaluate',
    'load': 'load',
    'train': 'train',
    'write_config': 'config',
    'write_report': 'report',
}


def __getattr__(name: str) -> Any:
    # Verbs load on first use, so that `selfsup --help` does not wait for torch.
    if name not in _VERB_MODULES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    import_module('selfsup.environment').check_installation()
    return getattr(import_module(f'selfsup.apis.{_VERB_MODULES[name]}'), name)
