"""Compiles the backbone's blocks, and checks whether `torch.compile` works."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.errors import UserError, one_line
from selfsup.models.algorithms import Algorithm

_DYNAMO_SETTINGS = dict(
    # A block class is compiled once per width, per view or chunk shape, and with and
    # without gradients.
    cache_size_limit=256,
    # Blocks already overlap with DDP's all-reduce. If they were split further, a
    # chunk's recomputation, which runs outside DDP, would use a different graph than
    # its first forward pass.
    optimize_ddp=False,
)


def probe_compile_error(device: torch.device) -> str | None:
    """Compile a small function on all ranks. Return the first error text, or None."""

    def probe(values: Tensor) -> Tensor:
        return (values + 1).sin()

    reason = None
    with with_heartbeat():
        logging.disable(logging.ERROR)  # torch would log a long traceback.
        try:
            torch.compile(probe)(torch.ones(8, device=device)).cpu()
        except Exception as error:  # Compilation can fail with many exception types.
            reason = _cause(error)
        finally:
            logging.disable(logging.NOTSET)
    return next(filter(None, gather_objects(reason)), None)


def _cause(error: BaseException) -> str:
    inner = getattr(error, 'inner_exception', error)
    return one_line(f'{type(inner).__name__}: {inner}'.partition('\n\n')[0])


@contextmanager
def compiled(algorithm: Algorithm) -> Iterator[None]:
    """Compile the algorithm's blocks inside this context only.

    Evaluation uses other shapes, which would trigger recompilation.
    """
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
            part._compiled_call_impl = None  # torch has no API to undo `compile`.
