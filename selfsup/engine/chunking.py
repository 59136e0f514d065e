"""Choosing how much of the backbone to recompute, so that a step fits in memory.

No choice changes the maths: where batch norm sees the chunks, their size is kept.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from mmengine.dist import get_world_size
from mmengine.runner import set_random_seed
from torch.utils._pytree import tree_map

from selfsup.datasets.loader.stream import RawBatch, TrainStream
from selfsup.distributed.devices import free_gpu_memory
from selfsup.distributed.fsdp import local_tensors
from selfsup.distributed.host_group import gather_objects, stack_host_tensors
from selfsup.distributed.limits import memory_limit
from selfsup.distributed.ranks import local_ranks
from selfsup.engine.batches import compute_loss, make_batch
from selfsup.engine.memory_trace import (
    CHUNKED_SIZES,
    UNCHUNKED_SIZES,
    MemoryModel,
    MemoryTrace,
)
from selfsup.engine.optim import ScheduledOptimWrapper
from selfsup.engine.plan import Plan
from selfsup.models.algorithms import Algorithm

# The rest is for kernels' workspaces and fragmentation; on a CPU, also for the loader.
USABLE_FRACTION = {'cuda': 0.85, 'cpu': 0.5}
_NEARLY_THE_LEAST = 1.05  # of the memory that the smallest chunks need


@dataclass(frozen=True)
class Chunking:
    """How the backbone runs.

    Attributes:
        micro_batch: The images in a chunk, or None if a view is not cut.
        recompute: Whether the backward pass recomputes each chunk or uncut view.
        recompute_blocks: Whether it then recomputes each block once more.
        needed_bytes: A rank's predicted peak, if it was measured.
        usable_bytes: What the peak was allowed to be.
    """

    micro_batch: int | None = None
    recompute: bool = False
    recompute_blocks: bool = False
    needed_bytes: int = 0
    usable_bytes: int = 0

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.usable_bytes

    def apply(self, algorithm: Algorithm) -> None:
        for branch in algorithm.branches():
            branch.micro_batch, branch.recompute = self.micro_batch, self.recompute
            branch.backbone.recompute_blocks = self.recompute_blocks


def usable_memory(device: torch.device, repeatable: bool) -> int:
    """Return the bytes that a step may take on every rank.

    Args:
        repeatable: Ignore what other processes hold. Chunks change the rounding, and a
            resumed run must then get the same ones.
    """
    if device.type == 'cpu':
        size = memory_limit() // local_ranks()
    elif repeatable:
        size = torch.cuda.mem_get_info(device)[1]
    else:
        size = free_gpu_memory(device)
    return int(USABLE_FRACTION[device.type] * min(gather_objects(size)))


def choose_chunking(
    plan: Plan, predict: Callable[[Chunking], int], usable: int, by_blocks: bool
) -> Chunking:
    """Return the fastest way that fits, or else one that needs about the least."""
    ways = [Chunking(plan.micro_batch, recompute=True)]
    if not plan.micro_batch:
        ways.insert(0, Chunking())
    if by_blocks and plan.norm_group:
        ways.append(Chunking(plan.micro_batch, recompute=True, recompute_blocks=True))
    way = next((each for each in ways if predict(each) <= usable), None)
    if way is None and plan.norm_group:
        way = min(ways, key=predict)
    elif way is None:

        def needs(size: int) -> int:
            return predict(Chunking(size, recompute=True))

        limit = max(usable, _NEARLY_THE_LEAST * needs(1))
        largest = bisect_right(range(1, plan.pass_size + 1), limit, key=needs)
        even = math.ceil(plan.pass_size / math.ceil(plan.pass_size / largest))
        way = Chunking(even, recompute=True)
    return replace(way, needed_bytes=predict(way), usable_bytes=usable)


class MemoryPredictor:
    """Predicts a rank's peak bytes for a `Chunking`. All ranks make each call.

    It runs forward and backward passes on a few images, and undoes their effects.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        optimizer: ScheduledOptimWrapper,
        stream: TrainStream,
        plan: Plan,
        device: torch.device,
    ) -> None:
        self.algorithm, self.optimizer, self.stream = algorithm, optimizer, stream
        self.plan, self.device = plan, device
        # MoCo cuts a rank's batch into several passes.
        self._passes = (algorithm.norm_groups or get_world_size()) // get_world_size()
        self._raw = stream.first_images(max(CHUNKED_SIZES))
        self._model = cache(self._fit)

    def __call__(self, way: Chunking) -> int:
        size = self.plan.pass_size
        chunk = math.ceil(size / math.ceil(size / (way.micro_batch or size)))
        step = self._model(way.recompute, way.recompute_blocks).peak(size, chunk)
        return max(gather_objects(step + self._lasting_bytes()))

    def _lasting_bytes(self) -> int:
        """Count what exists before the forward pass starts."""
        parameters = list(self.algorithm.parameters())
        trained = local_tensors([p for p in parameters if p.requires_grad])
        state = local_tensors([*parameters, *self.algorithm.buffers()])
        # A gradient, and a momentum or Adam's two moments.
        copies = 3 if 'betas' in self.optimizer.defaults else 2
        images = self.stream.batch_size // get_world_size()
        # This batch in float32, and the next one as it was loaded.
        values = sum(view[:, 0].numel() for view in self._raw.images.values())
        return (
            sum(tensor.nbytes for tensor in state + copies * trained)
            + images * (4 * values + self.stream.samples.view_bytes)
            + self.algorithm.untraced_bytes(images // self.plan.accumulate)
        )

    def _fit(self, recompute: bool, blocks: bool) -> MemoryModel:
        sizes = CHUNKED_SIZES if recompute else UNCHUNKED_SIZES
        with self._without_effects():
            # The first pass also makes the gradients, and whatever is built lazily.
            traces = [self._trace(n, recompute, blocks) for n in (sizes[0], *sizes)]
        return MemoryModel.fit(traces[1:])

    def _trace(self, size: int, recompute: bool, blocks: bool) -> list[int]:
        chunk = math.ceil(size / 2) if recompute else None
        Chunking(chunk, recompute, blocks).apply(self.algorithm)
        raw = _repeated(self._raw, size * self._passes)
        batch = make_batch(raw, self.stream.samples.preprocess, self.device)
        set_random_seed(0)  # A method may draw which operators to run.
        self.algorithm.clear_step()
        self.algorithm.before_step(stack_host_tensors(raw.index).T.flatten())
        with MemoryTrace(self.device) as trace:
            self.optimizer.backward(compute_loss(self.algorithm, batch)['loss'])
        return trace.bytes

    @contextmanager
    def _without_effects(self) -> Iterator[None]:
        buffers = dict(self.algorithm.named_buffers())
        before = {name: buffer.to('cpu', copy=True) for name, buffer in buffers.items()}
        self.algorithm.train()
        with torch.compiler.set_stance('force_eager'):
            yield
        for name, value in before.items():
            self.algorithm.get_buffer(name).copy_(value)
        self.algorithm.clear_step()
        self.algorithm.zero_grad()


def _repeated(raw: RawBatch, count: int) -> RawBatch:
    rows = torch.arange(count) % len(raw.index)
    return RawBatch(
        images={name: view[:, rows] for name, view in raw.images.items()},
        seeds={name: seeds[:, rows] for name, seeds in raw.seeds.items()},
        index=raw.index[rows],
        label=raw.label[rows],
        errors={},
        extras=tree_map(lambda value: value[:, rows], raw.extras),
    )
