"""Decides which networks reuse their frozen outputs for fixed views."""

from collections.abc import Iterator
from contextlib import contextmanager

from selfsup.distributed.ranks import local_world_size
from selfsup.engine.train_setup import TrainSetup
from selfsup.models import Branch
from selfsup.models.output_cache import OutputCache


def groups_that_reuse(setup: TrainSetup) -> list[list[Branch]]:
    """Return the branches that can reuse outputs, grouped by their frozen weights.

    Only a CPU run reuses them. A GPU would have to copy them from the host, and wait
    for the host to look them up.
    """
    has_fixed = getattr(setup.samples.make_views, 'has_fixed', False)
    # FSDP's ranks must run the same layers equally often.
    if not has_fixed or setup.device.type != 'cpu' or setup.plan.fsdp:
        return []
    branches = setup.algorithm.branches()
    partly_frozen = [
        each
        for each in branches
        if each.backbone.frozen_blocks and each.backbone.can_split
    ]
    groups = [partly_frozen, *([each] for each in branches if each.frozen)]
    return [group for group in groups if group]


@contextmanager
def reusing_frozen_outputs(setup: TrainSetup) -> Iterator[None]:
    """Give each group of branches an `OutputCache` during the block."""
    groups = groups_that_reuse(setup)
    for group in groups:
        shares = len(groups) * local_world_size()
        cache = OutputCache(setup.stream.spare_cache_bytes // shares)
        for branch in group:
            branch.cache = cache
    try:
        yield
    finally:
        for branch in setup.algorithm.branches():
            branch.cache = None
