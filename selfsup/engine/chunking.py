"""Chooses how to chunk and recompute the backbone so that a step fits in memory.

The choice never changes the maths: if batch norm sees the chunks, their size is fixed.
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
from selfsup.distributed.ranks import local_world_size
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

# The rest is left for kernel workspaces, fragmentation and, on a CPU, the data loader.
USABLE_FRACTION = {'cuda': 0.85, 'cpu': 0.5}
# If nothing fits, allow this multiple of the memory that the smallest chunks need.
_MIN_MEMORY_TOLERANCE = 1.05


@dataclass(frozen=True)
class Chunking:
    """How the backbone is split into chunks and recomputed to save memory.

    Attributes:
        micro_batch: The images per chunk, or None if views are not split.
        recompute: Whether the backward pass recomputes each chunk or unsplit view.
        recompute_blocks: Whether it also recomputes each block inside a chunk.
        needed_bytes: The predicted peak memory per rank, or 0 if it was not measured.
        usable_bytes: The memory that a step may use.
    """

    micro_batch: int | None = None
    recompute: bool = False
    recompute_blocks: bool = False
    needed_bytes: int = 0
    usable_bytes: int = 0

    @property
    def fits(self) -> bool:
        """Whether the predicted peak is within the usable memory."""
        return self.needed_bytes <= self.usable_bytes

    def apply(self, algorithm: Algorithm) -> None:
        """Set these options on all branches of the algorithm."""
        for branch in algorithm.branches():
            branch.micro_batch, branch.recompute = self.micro_batch, self.recompute
            branch.backbone.recompute_blocks = self.recompute_blocks


def usable_memory(device: torch.device, repeatable: bool) -> int:
    """Return the bytes that a step may use on every rank.

    Args:
        repeatable: Ignore the memory that other processes hold. The chunk size affects
            rounding, so a deterministic run must get the same chunks when it resumes.
    """
    if device.type == 'cpu':
        size = memory_limit() // local_world_size()
    elif repeatable:
        size = torch.cuda.mem_get_info(device)[1]
    else:
        size = free_gpu_memory(device)
    return int(USABLE_FRACTION[device.type] * min(gather_objects(size)))


def choose_chunking(
    plan: Plan, predict: Callable[[Chunking], int], usable: int, by_blocks: bool
) -> Chunking:
    """Return the fastest chunking that fits, or else one with near-minimal memory.

    Args:
        predict: Returns the peak bytes of a chunking.
        usable: The bytes that a step may use.
        by_blocks: Whether the backbone can recompute single blocks.
    """
    candidates = [Chunking(plan.micro_batch, recompute=True)]
    if not plan.micro_batch:
        candidates.insert(0, Chunking())
    if by_blocks and plan.norm_group:
        candidates.append(
            Chunking(plan.micro_batch, recompute=True, recompute_blocks=True)
        )
    chunking = next((each for each in candidates if predict(each) <= usable), None)
    if chunking is None and plan.norm_group:
        chunking = min(candidates, key=predict)
    elif chunking is None:

        def peak_bytes(size: int) -> int:
            return predict(Chunking(size, recompute=True))

        limit = max(usable, _MIN_MEMORY_TOLERANCE * peak_bytes(1))
        largest = bisect_right(range(1, plan.pass_size + 1), limit, key=peak_bytes)
        balanced = math.ceil(plan.pass_size / math.ceil(plan.pass_size / largest))
        chunking = Chunking(balanced, recompute=True)
    return replace(chunking, needed_bytes=predict(chunking), usable_bytes=usable)


class MemoryPredictor:
    """Predicts the peak bytes per rank for a `Chunking`. All ranks must call it.

    It runs forward and backward passes on a few images, and undoes their side effects.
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
        # MoCo splits a rank's batch into several forward passes.
        self._passes = (algorithm.norm_groups or get_world_size()) // get_world_size()
        self._raw = stream.first_images(max(CHUNKED_SIZES))
        self._model = cache(self._fit)

    def __call__(self, chunking: Chunking) -> int:
        size = self.plan.pass_size
        chunk = math.ceil(size / math.ceil(size / (chunking.micro_batch or size)))
        step = self._model(chunking.recompute, chunking.recompute_blocks).peak(
            size, chunk
        )
        return max(gather_objects(step + self._persistent_bytes()))

    def _persistent_bytes(self) -> int:
        """Return the bytes that are allocated before the forward pass starts."""
        parameters = list(self.algorithm.parameters())
        trained = local_tensors([p for p in parameters if p.requires_grad])
        state = local_tensors([*parameters, *self.algorithm.buffers()])
        # The gradient, plus either Adam's two moments or one momentum buffer.
        copies = 3 if 'betas' in self.optimizer.defaults else 2
        images = self.stream.batch_size // get_world_size()
        # The current batch is held in float32, and the next one in its loaded dtype.
        values = sum(view[:, 0].numel() for view in self._raw.images.values())
        return (
            sum(tensor.nbytes for tensor in state + copies * trained)
            + images * (4 * values + self.stream.samples.view_bytes)
            + self.algorithm.untraced_bytes(images // self.plan.accumulate)
        )

    def _fit(self, recompute: bool, blocks: bool) -> MemoryModel:
        sizes = CHUNKED_SIZES if recompute else UNCHUNKED_SIZES
        with self._without_side_effects():
            # Discard the first trace: it also allocates gradients and lazy state.
            traces = [self._trace(n, recompute, blocks) for n in (sizes[0], *sizes)]
        return MemoryModel.fit(traces[1:])

    def _trace(self, size: int, recompute: bool, blocks: bool) -> list[int]:
        chunk = math.ceil(size / 2) if recompute else None
        Chunking(chunk, recompute, blocks).apply(self.algorithm)
        raw = _repeated(self._raw, size * self._passes)
        batch = make_batch(raw, self.stream.samples.preprocess, self.device)
        set_random_seed(0)  # A method may choose its operators at random.
        self.algorithm.clear_step()
        self.algorithm.before_step(stack_host_tensors(raw.index).T.flatten())
        with MemoryTrace(self.device) as trace:
            self.optimizer.backward(compute_loss(self.algorithm, batch)['loss'])
        return trace.bytes

    @contextmanager
    def _without_side_effects(self) -> Iterator[None]:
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
    """Return a batch of `count` images, repeating those of `raw` as needed."""
    rows = torch.arange(count) % len(raw.index)
    return RawBatch(
        images={name: view[:, rows] for name, view in raw.images.items()},
        seeds={name: seeds[:, rows] for name, seeds in raw.seeds.items()},
        index=raw.index[rows],
        label=raw.label[rows],
        errors={},
        extras=tree_map(lambda value: value[:, rows], raw.extras),
    )
