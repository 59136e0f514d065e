"""Cross-entropy between two networks' scores for many rows and many prototypes.

Masked patches give tens of thousands of rows, with 65,536 scores each. So the loss and
its gradients are computed together, for one block of rows at a time, and no scores are
kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

_BLOCK_VALUES = 2**26  # scores in one block


def peak_bytes(rows: int, prototypes: int) -> int:
    """Return the temporary memory of `prototype_cross_entropy` in fp32."""
    return 3 * 4 * min(rows * prototypes, _BLOCK_VALUES)


def prototype_cross_entropy(
    student: Tensor,
    prototypes: Tensor,
    teacher: Tensor,
    teacher_prototypes: Tensor,
    offsets: Tensor,
    weights: Tensor,
) -> Tensor:
    """Return the weighted sum over rows of −Σ target·log softmax(student·prototypesᵀ).

    The target is softmax(teacher·teacher_prototypesᵀ − offsets), and gets no gradient.

    Args:
        student, teacher: (M, D) rows, already divided by their temperatures.
        prototypes, teacher_prototypes: (K, D) vectors.
        offsets: (K,) values.
        weights: (M,) values.
    """
    inputs = (student, prototypes, teacher, teacher_prototypes, offsets, weights)
    return _loss_and_gradients(*inputs)[0]


# One operator, so that the engine's memory trace does not scale a block with the batch.
@torch.library.custom_op('selfsup::prototype_cross_entropy', mutates_args=())
def _loss_and_gradients(
    student: Tensor,
    prototypes: Tensor,
    teacher: Tensor,
    teacher_prototypes: Tensor,
    offsets: Tensor,
    weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    loss = student.new_zeros(())
    student_grad, prototypes_grad = map(torch.zeros_like, (student, prototypes))
    size = max(1, _BLOCK_VALUES // len(prototypes))
    for start in range(0, len(student), size):
        rows = slice(start, start + size)
        log_p = (student[rows] @ prototypes.T).log_softmax(1)
        target = (teacher[rows] @ teacher_prototypes.T).sub_(offsets).softmax(1)
        loss -= weights[rows] @ (target * log_p).sum(1)
        error = log_p.exp_().sub_(target)  # the gradient with respect to the scores
        student_grad[rows] = weights[rows, None] * (error @ prototypes)
        prototypes_grad.addmm_(error.T, weights[rows, None] * student[rows])
        del log_p, target, error
    return loss, student_grad, prototypes_grad


def _save_gradients(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, loss_grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *(loss_grad * each for each in ctx.saved_tensors), None, None, None, None


_loss_and_gradients.register_autograd(_backward, setup_context=_save_gradients)
