"""L2-regularised logistic regression on fixed features, by scikit-learn's L-BFGS."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from threadpoolctl import ThreadpoolController
from torch import Tensor

from selfsup.evaluation.metrics import Scores, predict, score

_SCORED_ROWS = 8192  # at a time: logits for all would take gigabytes
_SMALL = 10**9  # multiplications in one step
_CERTAIN = 1e4  # the logit of a class that is always, or never, present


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
        tolerance: Stop at this share of the first gradient. scikit-learn's own test is
            absolute, and with many classes it passes before the first step.
    """

    intercept: bool
    tolerance: float
    max_iter: int
    dtype: torch.dtype = torch.float64

    def path(
        self, features: Tensor, labels: Tensor, classes: int, l2: Sequence[float]
    ) -> Iterator[Fit]:
        """Yield a fit for each of `l2`. Each starts from the last, so let them fall."""
        x, y = features.to(self.dtype, copy=True).numpy(), labels.numpy()
        # The free bias takes the mean up, and L-BFGS needs far fewer steps without it.
        mean = x.mean(0, dtype=np.float64) * self.intercept
        x -= mean
        for weight, bias, converged in self._fits(x, y, classes, l2):
            yield Fit(weight, bias - weight @ torch.from_numpy(mean), converged)

    def _fits(
        self, x: np.ndarray, y: np.ndarray, classes: int, l2: Sequence[float]
    ) -> Iterator[Fit]:
        if y.ndim == 1:
            yield from self._single_label(x, y, classes, l2)
            return
        each = [self._one_class(x, column, l2) for column in y.T]
        for fits in zip(*each, strict=True):
            weights, biases, converged = zip(*fits, strict=True)
            yield Fit(torch.cat(weights), torch.cat(biases), all(converged))

    def _one_class(
        self, x: np.ndarray, y: np.ndarray, l2: Sequence[float]
    ) -> list[Fit]:
        fits = self._single_label(x[y >= 0], y[y >= 0].astype(np.int64), 2, l2)
        return [Fit(w.diff(dim=0), b.diff(), converged) for w, b, converged in fits]

    def _single_label(
        self, x: np.ndarray, y: np.ndarray, classes: int, l2: Sequence[float]
    ) -> Iterator[Fit]:
        from sklearn.exceptions import ConvergenceWarning  # slow to import
        from sklearn.linear_model import LogisticRegression

        present = np.unique(y)
        model = LogisticRegression(
            fit_intercept=self.intercept,
            tol=self.tolerance * _first_gradient(x, y, classes),
            max_iter=self.max_iter,
            warm_start=True,
        )
        # In small products, NumPy's and SciPy's idle threads only take cores away.
        pools = ThreadpoolController()
        threads = 1 if x.size * classes < _SMALL else None
        for strength in l2:
            weight = np.zeros((classes, x.shape[1]))
            bias = np.full(classes, -_CERTAIN)
            bias[present], converged = 0, True
            if len(present) > 1:
                with (
                    warnings.catch_warnings(),
                    pools.limit(limits=threads, user_api='blas'),
                ):
                    # It is told in the result instead, as are its guesses about labels.
                    warnings.simplefilter('ignore', ConvergenceWarning)
                    warnings.filterwarnings('ignore', 'The number of unique classes')
                    model.set_params(C=1 / strength).fit(x, y)
                fitted = present[-len(model.coef_) :]  # Two classes share one row.
                weight[fitted], bias[fitted] = model.coef_, model.intercept_
                converged = bool(model.n_iter_[0] < self.max_iter)
            yield Fit(torch.from_numpy(weight), torch.from_numpy(bias), converged)


def _first_gradient(x: np.ndarray, y: np.ndarray, classes: int) -> float:
    """Return the largest entry of the mean loss's gradient, less the classes' sizes."""
    sums = torch.from_numpy(
        -np.outer(np.bincount(y, minlength=classes), x.mean(0)).astype(x.dtype)
    )
    sums.index_add_(0, torch.from_numpy(y), torch.from_numpy(x))
    return float(sums.abs().max()) / len(x)
