"""Muon (Jordan et al., 2024): momentum SGD with orthogonalized updates.

The versions in torch and timm always orthogonalize in bf16. That is inexact in an fp32
run, and very slow on a CPU without bf16 support.
"""

from typing import Any

import torch
from torch import Tensor

from selfsup.distributed.fsdp import copy_with_layout, full_tensor, is_sharded
from selfsup.registry import OPTIMIZERS

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Approximately orthogonalize an (M, N) matrix with five Newton-Schulz steps.

    The result has the same singular vectors, and all but the smallest singular values
    are near 1. It is computed and returned in `dtype`.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T
    a, b, c = _NEWTON_SCHULZ
    x = (matrix / (matrix.norm() + 1e-7)).to(dtype).contiguous()
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@OPTIMIZERS.register_module()
class Muon(torch.optim.AdamW):
    """Muon for matrices and convolution kernels, and AdamW for all other parameters.

    Its full-rank updates help in short runs, where methods without negatives otherwise
    learn low-rank features. A matrix's update has an RMS of 0.2·lr, close to AdamW's.

    Args:
        betas: AdamW's betas. The first is also Muon's Nesterov momentum.
        precision: The precision of the run. The engine passes it.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        precision: str = 'fp32',
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, fused=True)
        self.in_bf16 = precision == 'bf16'

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the weights. The gradients of matrices are set to None."""
        for group in self.param_groups:
            for weight in group['params']:
                if weight.grad is not None and weight.ndim > 1 and len(weight) > 1:
                    self._update(weight, group)
                    weight.grad = None  # Makes AdamW skip it.
        super().step()

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        state, momentum = self.state[weight], group['betas'][0]
        if not state:
            # AdamW expects a step count in every state that it loads.
            state.update(velocity=torch.zeros_like(weight), step=torch.zeros(()))
        velocity = state['velocity'].lerp_(weight.grad, 1 - momentum)
        direction = full_tensor(weight.grad.lerp_(velocity, momentum)).movedim(1, -1)
        matrix = direction.flatten(1)  # No copy for channels-last weights.
        step = orthogonalize(matrix, torch.bfloat16 if self.in_bf16 else matrix.dtype)
        scale = 0.2 * max(matrix.shape) ** 0.5
        weight.mul_(1 - group['lr'] * group['weight_decay'])
        step = step.reshape(direction.shape).movedim(-1, 1)
        step = copy_with_layout(weight, step) if is_sharded(weight) else step
        weight.sub_(step, alpha=group['lr'] * scale)
