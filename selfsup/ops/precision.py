"""Choosing the type in which networks multiply."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from selfsup.errors import check_choice

DTYPES = {'fp32': torch.float32, 'bf16': torch.bfloat16, 'fp16': torch.float16}


def resolve_precision(precision: str, device: torch.device) -> str:
    """Turn 'auto' into the fastest type of the hardware, and 'amp' into a 16-bit one."""
    check_choice('precision', precision, ['auto', 'amp', *DTYPES])
    if precision in DTYPES:
        return precision
    if device.type == 'cuda':
        return 'bf16' if torch.cuda.get_device_capability(device) >= (8, 0) else 'fp16'
    # Emulated bf16 is slower than fp32. torch has no public form of this question.
    is_fast = torch.cpu._is_avx512_bf16_supported()
    return 'bf16' if is_fast or precision == 'amp' else 'fp32'


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Multiply in `precision`; 'fp32' switches an outer autocast off."""
    reduced = precision != 'fp32'
    # A cached copy of a weight would sum the gradients of its uses in 16 bits.
    return torch.autocast(
        device.type, DTYPES[precision] if reduced else None, reduced, False
    )


@contextmanager
def full_fp32(precision: str) -> Iterator[None]:
    """For 'fp32', keep cuDNN from rounding convolutions to TF32, as it does unasked."""
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed and precision != 'fp32'
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def at_least_fp32(value: Tensor) -> Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float32))
