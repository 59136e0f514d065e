"""Mixed precision: choosing the compute dtype, and autocast."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from selfsup.errors import check_choice

DTYPES = {'fp32': torch.float32, 'bf16': torch.bfloat16, 'fp16': torch.float16}


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return 'fp32', 'bf16' or 'fp16' for a `precision` option.

    'auto' selects the fastest dtype on `device`, and 'amp' always a 16-bit one.
    """
    check_choice('precision', precision, ['auto', 'amp', *DTYPES])
    if precision in DTYPES:
        return precision
    if device.type == 'cuda':
        return 'bf16' if torch.cuda.get_device_capability(device) >= (8, 0) else 'fp16'
    # Emulated bf16 is slower than fp32. torch has no public API for this check.
    is_fast = torch.cpu._is_avx512_bf16_supported()
    return 'bf16' if is_fast or precision == 'amp' else 'fp32'


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return an autocast context for `precision`. 'fp32' disables an outer one."""
    reduced = precision != 'fp32'
    # Disable the cache: a cached weight would accumulate its gradients in 16 bits.
    return torch.autocast(
        device.type, DTYPES[precision] if reduced else None, reduced, False
    )


@contextmanager
def full_fp32(precision: str) -> Iterator[None]:
    """If `precision` is 'fp32', disable cuDNN's default TF32 convolutions."""
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed and precision != 'fp32'
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def at_least_fp32(value: Tensor) -> Tensor:
    """Cast `value` to float32, unless its dtype is already wider."""
    return value.to(torch.promote_types(value.dtype, torch.float32))
