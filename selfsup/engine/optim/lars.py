"""LARS (layer-wise adaptive rate scaling), in the form that BYOL uses."""

from typing import Any

import torch

from selfsup.distributed.fsdp import full_tensor, local_tensors
from selfsup.registry import OPTIMIZERS


@OPTIMIZERS.register_module()
class LARS(torch.optim.Optimizer):
    """SGD with momentum, with each tensor's step scaled by its weight norm.

    For a weight w with gradient g, weight decay λ, momentum m and velocity v:

        d = g + λw;  d ← d·trust·‖w‖/‖d‖;  v ← m·v + d;  w ← w − lr·v

    The factor on d is 1 if either norm is 0, and in groups with `adapt=False`.

    Args:
        trust: The trust coefficient.
        lr_in_momentum: Use v ← m·v + lr·d and w ← w − v, as SimCLR does.
        nesterov: Step along m·v + d instead of v.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust: float = 0.001,
        lr_in_momentum: bool = False,
        nesterov: bool = False,
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, adapt=True)
        super().__init__(
            params, dict(defaults, trust=trust, lr_in_momentum=lr_in_momentum)
        )
        self.nesterov = nesterov

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the weights. Weight decay is added to the gradients in place."""
        for group in self.param_groups:
            if weights := [p for p in group['params'] if p.grad is not None]:
                self._update(group, weights)

    def _update(self, group: dict[str, Any], weights: list[Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]['velocity'] = torch.zeros_like(weight)
        velocities = [self.state[weight]['velocity'] for weight in weights]
        directions = [weight.grad for weight in weights]  # changed in place
        if group['weight_decay']:
            torch._foreach_add_(directions, weights, alpha=group['weight_decay'])
        inner_lr, outer_lr = (
            (group['lr'], 1) if group['lr_in_momentum'] else (1, group['lr'])
        )
        torch._foreach_mul_(velocities, group['momentum'])
        if group['adapt']:
            w, d = (
                full_tensor(torch.stack(torch._foreach_norm(x)))
                for x in (weights, directions)
            )
            factors = torch.where((w > 0) & (d > 0), group['trust'] * w / d, 1)
        else:
            factors = local_tensors(weights)[0].new_ones(len(weights))
        weights, directions, velocities = map(
            local_tensors, (weights, directions, velocities)
        )
        torch._foreach_addcmul_(velocities, directions, factors.unbind(), inner_lr)
        if self.nesterov:
            torch._foreach_addcmul_(weights, directions, factors.unbind(), -group['lr'])
            outer_lr *= group['momentum']
        torch._foreach_sub_(weights, velocities, alpha=outer_lr)
