"""L2-regularised logistic regression on frozen features.

It minimises scikit-learn's objective with SciPy's L-BFGS. scikit-learn's own solver
cannot be preconditioned, so it needs thousands of steps on the correlated features of
an encoder.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor

from selfsup.metrics.classification import Scores, predict, score

_PREDICT_ROWS = 8192  # rows per chunk; all logits at once would take gigabytes
_SATURATED_LOGIT = 1e4  # the logit of a class that is always, or never, present
_PROB_VARIANCE = 0.25  # assumed Σ p·(1 − p) over the classes; affects only speed

_Solution = tuple[
    Tensor, bool
]  # weights with the bias last, and whether they converged


class Fit(NamedTuple):
    """A fitted linear classifier: logits = features · `weight`ᵀ + `bias`."""

    weight: Tensor
    bias: Tensor
    converged: bool

    def predict(self, features: Tensor, multi_label: bool = False) -> Tensor:
        """Return `classification.predict` of the logits for (N, D) features."""
        parts = (rows.double() for rows in features.split(_PREDICT_ROWS))
        logits = (F.linear(rows, self.weight, self.bias) for rows in parts)
        return torch.cat([predict(each, multi_label) for each in logits])

    def score(self, features: Tensor, labels: Tensor) -> Scores:
        """Return the classification metrics for (N, D) features and their labels."""
        return score(self.predict(features, labels.ndim == 2), labels)


def centre_and_normalize(features: Tensor) -> Tensor:
    """Subtract each sample's own mean and scale it to unit length, as MSN does."""
    return F.normalize(features - features.mean(1, keepdim=True), dim=1)


@dataclass(frozen=True)
class Solver:
    """Minimises Σ cross-entropy + l2·½‖W‖², as scikit-learn does with C = 1/l2.

    Attributes:
        intercept: Whether to fit a bias, which is not regularised.
        tolerance: Stop when the gradient falls to this fraction of the initial
            gradient, or when the loss stops decreasing.
        max_iter: The maximum number of L-BFGS iterations per fit.
        dtype: The precision in which the loss and the gradient are computed.
    """

    intercept: bool
    tolerance: float
    max_iter: int
    dtype: torch.dtype = torch.float64

    def path(
        self, features: Tensor, labels: Tensor, classes: int, l2: Sequence[float]
    ) -> Iterator[Fit]:
        """Yield one fit for each regularisation strength in `l2`.

        Each fit is warm-started from the previous one, so pass `l2` in decreasing
        order. `features` is (N, D), and `labels` is (N,) or multi-label (N, C).
        """
        # Centring and rotating do not change the solution: the unregularised bias
        # absorbs the mean, and the L2 penalty is invariant to rotation.
        mean = features.mean(0, dtype=torch.float64) * self.intercept
        x = features.to(self.dtype) - mean.to(self.dtype)
        axes = _principal_axes(x)
        x = F.pad(x @ axes.T.to(self.dtype), (0, 1), value=float(self.intercept))
        for rows, converged in self._fits(x, labels, classes, l2):
            weight = rows[:, :-1] @ axes
            yield Fit(weight, rows[:, -1] - weight @ mean, converged)

    def _fits(
        self, x: Tensor, y: Tensor, classes: int, l2: Sequence[float]
    ) -> Iterator[_Solution]:
        if y.ndim == 1:
            yield from self._single_label(x, y, classes, l2)
            return
        per_class = [[*self._single_label(x[c >= 0], c[c >= 0], 2, l2)] for c in y.T]
        for fits in zip(*per_class, strict=True):
            pairs, converged = zip(*fits, strict=True)
            yield torch.cat([pair.diff(dim=0) for pair in pairs]), all(converged)

    def _single_label(
        self, x: Tensor, y: Tensor, classes: int, l2: Sequence[float]
    ) -> Iterator[_Solution]:
        present, y = y.unique(return_inverse=True)
        weights = torch.zeros(len(present), x.shape[1], dtype=torch.float64)
        # For two classes, scikit-learn fits and penalises only the rows' difference.
        factor = 2 if len(present) == 2 else 1
        objective = _Objective(x, y) if len(present) > 1 else None
        for strength in l2:
            converged = True
            if objective:
                weights, converged = self._minimise(
                    objective, weights, factor * strength
                )
            rows = weights.new_zeros(classes, x.shape[1])
            rows[:, -1] = -_SATURATED_LOGIT
            rows[present.long()] = weights
            yield rows, converged

    def _minimise(self, objective: '_Objective', start: Tensor, l2: float) -> _Solution:
        from scipy.optimize import minimize  # slow to import

        penalty = torch.full_like(objective.curvature, l2)
        penalty[-1] = 0  # the bias
        # Preconditioner: after scaling, the curvature is similar in every direction.
        scale = (objective.curvature + penalty).clamp_min(1e-12).rsqrt()

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            rows = torch.from_numpy(flat).view_as(start) * scale
            loss, gradient = objective(rows)
            loss += float((penalty * rows.square()).sum()) / 2
            return loss, ((gradient + penalty * rows) * scale).flatten().numpy()

        options = dict(
            gtol=self.tolerance * float((objective.first_gradient * scale).abs().max()),
            ftol=torch.finfo(self.dtype).eps,
            maxiter=self.max_iter,
            maxfun=100 * self.max_iter,
        )
        initial = (start / scale).flatten().numpy()
        with threadpool_limits(1, 'blas'):  # SciPy's idle threads would slow torch's.
            result = minimize(
                loss_and_gradient, initial, (), 'L-BFGS-B', True, options=options
            )
        weights = torch.from_numpy(result.x).view_as(start) * scale
        return weights, result.nit < self.max_iter


class _Objective:
    """The summed cross-entropy and its gradient, for (N, D) features `x`."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.truth = x, (y, torch.arange(len(y)))
        classes = int(y.max()) + 1
        # The estimated curvature along each axis, for a partly trained classifier.
        self.curvature = x.norm(dim=0).double().square() * _PROB_VARIANCE / classes
        self.first_gradient = self(x.new_zeros(classes, x.shape[1]))[1]

    def __call__(self, rows: Tensor) -> tuple[float, Tensor]:
        log_p = (rows.to(self.x.dtype) @ self.x.T).log_softmax(0)
        loss = -float(log_p[self.truth].sum(dtype=torch.float64))
        errors = log_p.exp_()
        errors[self.truth] -= 1
        return loss, (errors @ self.x).double()


def _principal_axes(x: Tensor) -> Tensor:
    """Return an orthonormal basis of the row space of `x`, where the solution is."""
    if len(x) < x.shape[1]:
        return torch.linalg.svd(x.double(), full_matrices=False).Vh
    return torch.linalg.eigh((x.T @ x).double()).eigenvectors.T
