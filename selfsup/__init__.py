"""Self-supervised image pretraining."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from selfsup.errors import UserError
from selfsup.version import __version__ as __version__

if TYPE_CHECKING:
    from selfsup.apis.check import check
    from selfsup.apis.config import write_config
    from selfsup.apis.convert import convert
    from selfsup.apis.duplicates import duplicates
    from selfsup.apis.embed import embed
    from selfsup.apis.evaluate import evaluate
    from selfsup.apis.load import load
    from selfsup.apis.pack import pack
    from selfsup.apis.predict import predict
    from selfsup.apis.report import report
    from selfsup.apis.test import test
    from selfsup.apis.train import train
    from selfsup.apis.transfer import transfer

__all__ = [
    'UserError',
    'check',
    'convert',
    'duplicates',
    'embed',
    'evaluate',
    'load',
    'pack',
    'predict',
    'report',
    'test',
    'train',
    'transfer',
    'write_config',
]


def __dir__() -> list[str]:
    return [*__all__, '__version__']


def __getattr__(name: str) -> Any:
    # Import the API lazily, so that `selfsup --help` does not import torch.
    if name not in __all__:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    import_module('selfsup.environment').check_installation()
    return getattr(import_module(f'selfsup.apis.{name.removeprefix("write_")}'), name)
