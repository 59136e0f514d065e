"""Chooses how a run's layers are computed: compiled, or by faster eager kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from selfsup.engine.compiling import compiled
from selfsup.engine.train_setup import TrainSetup
from selfsup.models.layers.fast_kernels import inference_kernels, training_kernels


@contextmanager
def fastest_kernels(setup: TrainSetup) -> Iterator[None]:
    """Speed up the algorithm's layers during the block. Only the rounding changes."""
    algorithm, plan, device = setup.algorithm, setup.plan, setup.device
    if plan.compile:
        with compiled(algorithm):
            yield
        return
    with ExitStack() as stack:
        stack.enter_context(training_kernels(algorithm, device, plan.precision))
        # A GPU's memory plan has no room for copies of the weights.
        if device.type == 'cpu' and not plan.fsdp:
            for branch in algorithm.branches():
                if branch.frozen or (algorithm.frozen and branch is algorithm.online):
                    stack.enter_context(
                        inference_kernels(branch.backbone, device, plan.precision)
                    )
        yield
