"""L2-regularised logistic regression on fixed features.

It has scikit-learn's objective and SciPy's L-BFGS. scikit-learn's own solver cannot be
preconditioned, and on an encoder's correlated features it needs thousands of steps.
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

_SCORED_ROWS = 8192  # at a time: logits for all would take gigabytes
_CERTAIN = 1e4  # the logit of a class that is always, or never, present
_UNCERTAINTY = 0.25  # Σ p·(1 − p) over the classes; only speed depends on it

_Rows = tuple[Tensor, bool]  # weights with the bias last, and whether they converged


class Fit(NamedTuple):
    """A linear classifier: logits = features · `weight`ᵀ + `bias`."""

    weight: Tensor
    bias: Tensor
    converged: bool

    def predict(self, features: Tensor, multi_label: bool = False) -> Tensor:
        parts = (rows.double() for rows in features.split(_SCORED_ROWS))
        logits = (F.linear(rows, self.weight, self.bias) for rows in parts)
        return torch.cat([predict(each, multi_label) for each in logits])

    def score(self, features: Tensor, labels: Tensor) -> Scores:
        return score(self.predict(features, labels.ndim == 2), labels)


def centre_and_normalize(features: Tensor) -> Tensor:
    """Subtract each sample's own mean and scale it to unit length, as MSN does."""
    return F.normalize(features - features.mean(1, keepdim=True), dim=1)


@dataclass(frozen=True)
class Solver:
    """Minimises Σ cross-entropy + l2·½‖W‖², which is scikit-learn's C = 1/l2.

    Attributes:
        tolerance: Stop at this share of the first gradient, or when the loss has
            stopped falling.
    """

    intercept: bool
    tolerance: float
    max_iter: int
    dtype: torch.dtype = torch.float64

    def path(
        self, features: Tensor, labels: Tensor, classes: int, l2: Sequence[float]
    ) -> Iterator[Fit]:
        """Yield a fit for each of `l2`. Each starts from the last, so let them fall."""
        # The free bias takes the mean up, and the penalty is the same on any axes.
        mean = features.mean(0, dtype=torch.float64) * self.intercept
        x = features.to(self.dtype) - mean.to(self.dtype)
        axes = _principal_axes(x)
        x = F.pad(x @ axes.T.to(self.dtype), (0, 1), value=float(self.intercept))
        for rows, converged in self._fits(x, labels, classes, l2):
            weight = rows[:, :-1] @ axes
            yield Fit(weight, rows[:, -1] - weight @ mean, converged)

    def _fits(
        self, x: Tensor, y: Tensor, classes: int, l2: Sequence[float]
    ) -> Iterator[_Rows]:
        if y.ndim == 1:
            yield from self._single_label(x, y, classes, l2)
            return
        each = [[*self._single_label(x[c >= 0], c[c >= 0], 2, l2)] for c in y.T]
        for fits in zip(*each, strict=True):
            pairs, converged = zip(*fits, strict=True)
            yield torch.cat([pair.diff(dim=0) for pair in pairs]), all(converged)

    def _single_label(
        self, x: Tensor, y: Tensor, classes: int, l2: Sequence[float]
    ) -> Iterator[_Rows]:
        present, y = y.unique(return_inverse=True)
        own = torch.zeros(len(present), x.shape[1], dtype=torch.float64)
        # scikit-learn gives two classes one row, their difference, and penalises that.
        factor = 2 if len(present) == 2 else 1
        objective = _Objective(x, y) if len(present) > 1 else None
        for strength in l2:
            converged = True
            if objective:
                own, converged = self._minimise(objective, own, factor * strength)
            rows = own.new_zeros(classes, x.shape[1])
            rows[:, -1] = -_CERTAIN
            rows[present.long()] = own
            yield rows, converged

    def _minimise(self, objective: '_Objective', start: Tensor, l2: float) -> _Rows:
        from scipy.optimize import minimize  # slow to import

        penalty = torch.full_like(objective.curvature, l2)
        penalty[-1] = 0  # the bias
        # In these units the loss curves about equally in every direction.
        unit = (objective.curvature + penalty).clamp_min(1e-12).rsqrt()

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            rows = torch.from_numpy(flat).view_as(start) * unit
            loss, gradient = objective(rows)
            loss += float((penalty * rows.square()).sum()) / 2
            return loss, ((gradient + penalty * rows) * unit).flatten().numpy()

        options = dict(
            gtol=self.tolerance * float((objective.first_gradient * unit).abs().max()),
            ftol=torch.finfo(self.dtype).eps,
            maxiter=self.max_iter,
            maxfun=100 * self.max_iter,
        )
        first = (start / unit).flatten().numpy()
        with threadpool_limits(1, 'blas'):  # SciPy's idle threads would slow torch's.
            found = minimize(
                loss_and_gradient, first, (), 'L-BFGS-B', True, options=options
            )
        return torch.from_numpy(found.x).view_as(
            start
        ) * unit, found.nit < self.max_iter


class _Objective:
    """The summed cross-entropy of (N, D) rows, with its gradient."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.truth = x, (y, torch.arange(len(y)))
        classes = int(y.max()) + 1
        # Along each axis, for a half-trained classifier.
        self.curvature = x.norm(dim=0).double().square() * _UNCERTAINTY / classes
        self.first_gradient = self(x.new_zeros(classes, x.shape[1]))[1]

    def __call__(self, rows: Tensor) -> tuple[float, Tensor]:
        log_p = (rows.to(self.x.dtype) @ self.x.T).log_softmax(0)
        loss = -float(log_p[self.truth].sum(dtype=torch.float64))
        errors = log_p.exp_()
        errors[self.truth] -= 1
        return loss, (errors @ self.x).double()


def _principal_axes(x: Tensor) -> Tensor:
    """Return orthonormal rows that span those of `x`, and so span the solution."""
    if len(x) < x.shape[1]:
        return torch.linalg.svd(x.double(), full_matrices=False).Vh
    return torch.linalg.eigh((x.T @ x).double()).eigenvectors.T
