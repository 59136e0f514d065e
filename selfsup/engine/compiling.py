"""Compiling the backbones' blocks, where that can work."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.errors import UserError, one_line
from selfsup.models.algorithms import Algorithm

_DYNAMO_SETTINGS = dict(
    # A block's class is compiled for each width, each view's or chunk's shape, and
    # with and without gradients.
    cache_size_limit=256,
    # Blocks already overlap with DDP's reduction. Splitting them further would give a
    # chunk's recomputation, which runs outside DDP, another graph than its first pass.
    optimize_ddp=False,
)


def why_compiling_fails(device: torch.device) -> str | None:
    """Compile a small function on all ranks, and return any rank's reason to fail."""

    def probe(values: Tensor) -> Tensor:
        return (values + 1).sin()

    reason = None
    with with_heartbeat():
        logging.disable(logging.ERROR)  # torch would log the failure at length.
        try:
            torch.compile(probe)(torch.ones(8, device=device)).cpu()
        except Exception as error:  # The causes are many, and so are their types.
            reason = _cause(error)
        finally:
            logging.disable(logging.NOTSET)
    return next(filter(None, gather_objects(reason)), None)


def _cause(error: BaseException) -> str:
    inner = getattr(error, 'inner_exception', error)
    return one_line(f'{type(inner).__name__}: {inner}'.partition('\n\n')[0])


@contextmanager
def compiled(algorithm: Algorithm) -> Iterator[None]:
    """Compile for training only: scoring has other shapes, and would compile anew."""
    from torch._dynamo.exc import TorchDynamoException

    parts = algorithm.compiled_parts()
    for part in parts:
        part.compile(dynamic=False)
    try:
        with torch._dynamo.config.patch(_DYNAMO_SETTINGS):
            yield
    except TorchDynamoException as error:
        if isinstance(getattr(error, 'inner_exception', None), torch.OutOfMemoryError):
            raise torch.OutOfMemoryError from error
        raise UserError(
            f'torch could not compile the backbone ({_cause(error)}). Pass '
            '--cfg-options compile=False.'
        ) from error
    finally:
        for part in parts:
            part._compiled_call_impl = None  # `Module.compile` has no inverse.
