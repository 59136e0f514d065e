"""Start fine-tuning from a linear probe (Kumar et al., 2022).

With few labels there are too few steps to train a new head, and its large gradients
damage the pretrained features.
"""

import torch
from mmengine.hooks import Hook
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.splits import sample
from selfsup.engine import SelfSupRunner
from selfsup.evaluation.protocols.base import Protocol, Task, labels_of
from selfsup.metrics.logistic import Solver

_MAX_IMAGES = 5000
_L2 = 0.025  # for features of unit length
_SOLVER = Solver(True, tolerance=1e-4, max_iter=100, dtype=torch.float32)


def fit_probe(protocol: Protocol, task: Task, images: ImageSource) -> dict[str, Tensor]:
    """Return the state of a linear layer that classifies the encoder's features."""
    images = sample(images, _MAX_IMAGES, task.seed)
    features = protocol.feature_extractor(task)(images)
    task.encoder.cpu()

    def solve() -> dict[str, Tensor]:
        mean = features.mean(0)
        scale = (features - mean).norm(dim=1).mean().clamp(min=1e-6)
        inputs, classes = (features - mean) / scale, len(task.train.classes)
        (fit,) = _SOLVER.path(inputs, labels_of(images), classes, [_L2])
        weight = fit.weight.to(mean) / scale
        return dict(weight=weight, bias=fit.bias.to(mean) - weight @ mean)

    return protocol.on_rank0(solve)


class StartFromProbeHook(Hook):
    """Gives the head of a new run the weights from `fit_probe`."""

    priority = 'HIGH'

    def __init__(self, state: dict[str, Tensor]) -> None:
        self.state = state

    def before_train(self, runner: SelfSupRunner) -> None:
        if not runner.iter:
            runner.algorithm.get_submodule('heads.0.fc').load_state_dict(self.state)
