"""Scales the learning rate with the batch size."""

from dataclasses import dataclass

from selfsup.errors import check_choice, check_count

_EXPONENTS = {'linear': 1.0, 'sqrt': 0.5, 'none': 0.0}


@dataclass(frozen=True)
class LrScaling:
    """The `auto_scale_lr` section of a config.

    Attributes:
        rule: How the learning rate scales with the batch size: 'linear', 'sqrt' or
            'none'.
        base_batch_size: The batch size that the optimizer's `lr` is given for.
        warmup_from_batch_size: Smaller batch sizes get no learning rate warm-up.
    """

    rule: str = 'none'
    base_batch_size: int = 256
    warmup_from_batch_size: int = 1

    def __post_init__(self) -> None:
        check_choice('rule', self.rule, _EXPONENTS)
        check_count('base_batch_size', self.base_batch_size)
        check_count('warmup_from_batch_size', self.warmup_from_batch_size)

    def factor(self, batch_size: int) -> float:
        """Return the learning rate multiplier for a global batch size."""
        return (batch_size / self.base_batch_size) ** _EXPONENTS[self.rule]
