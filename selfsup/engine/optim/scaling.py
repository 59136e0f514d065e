"""How the learning rate follows the batch size."""

from dataclasses import dataclass

from selfsup.errors import check_choice, check_count

_EXPONENTS = {'linear': 1.0, 'sqrt': 0.5, 'none': 0.0}


@dataclass(frozen=True)
class LrScaling:
    """The optimizer's `lr` holds at `base_batch_size`; `rule` carries it to others.

    Attributes:
        warmup_from_batch_size: Smaller batches go without the learning rate's warm-up.
    """

    rule: str = 'none'
    base_batch_size: int = 256
    warmup_from_batch_size: int = 1

    def __post_init__(self) -> None:
        check_choice('rule', self.rule, _EXPONENTS)
        check_count('base_batch_size', self.base_batch_size)
        check_count('warmup_from_batch_size', self.warmup_from_batch_size)

    def factor(self, batch_size: int) -> float:
        return (batch_size / self.base_batch_size) ** _EXPONENTS[self.rule]
