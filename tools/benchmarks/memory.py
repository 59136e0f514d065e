"""Print what `micro_batch='auto'` chooses for each recipe on GPUs of 16 to 80 GB.

    python tools/benchmarks/memory.py msn/vit_b --gpus 1 8
    torchrun --nproc-per-node 2 tools/benchmarks/memory.py byol/resnet50 --gpus 2 8

It needs no GPU: the engine's memory predictor traces the full-size networks in bf16 on
a few images. Two ranks are enough to model any multi-GPU run, including synchronised
batch norm.
"""

import argparse
import gc
import tempfile
from collections.abc import Iterator

import pic_scale  # noqa: F401 (it registers NoiseImages)
import torch
from mmengine.dist import get_rank

from selfsup.config import load_config
from selfsup.distributed.process_group import distributed_context
from selfsup.engine import SelfSupRunner
from selfsup.engine.chunking import (
    USABLE_FRACTION,
    Chunking,
    MemoryPredictor,
    choose_chunking,
)
from selfsup.engine.plan import make_plan
from selfsup.ops import attention

GPU_SIZES = (16, 24, 40, 80)  # in GB
CONTEXT_BYTES = 0.6e9  # an allowance for CUDA's context and NCCL
IMAGENET_SIZE = 1_281_167


def choices(
    config: str, gpus: list[int], device: torch.device
) -> Iterator[tuple[int, list[Chunking]]]:
    """Yield each number of GPUs, with the chunking for each of `GPU_SIZES`."""
    attention._MAX_EXPLICIT_TOKENS = 0  # A GPU always uses the fused kernel.
    with tempfile.TemporaryDirectory() as work_dir:
        options = {
            'train_dataloader.dataset': dict(type='NoiseImages', size=IMAGENET_SIZE),
            'train_dataloader.cache_gb': 0,
            'compile': False,
            'precision': 'bf16',
            'visualizer.vis_backends': [],
            'work_dir': work_dir,
        }
        cfg = load_config(config, options)
        runner = SelfSupRunner(load_config(config, options, dict(micro_batch=None)))
        setup = runner.prepare_training()
        algorithm, stream = setup.algorithm, setup.stream
        predict = MemoryPredictor(
            algorithm, setup.optim_wrapper, stream, setup.plan, device
        )
        by_blocks = algorithm.online.backbone.can_recompute_blocks
        usable = [
            USABLE_FRACTION['cuda'] * (1e9 * gb - CONTEXT_BYTES) for gb in GPU_SIZES
        ]
        for count in gpus:
            stream.shorten_batches(cfg.train_dataloader.batch_size // count)
            plan = predict.plan = make_plan(cfg, stream, algorithm, device)
            yield count, [choose_chunking(plan, predict, n, by_blocks) for n in usable]


def describe(chunking: Chunking) -> str:
    """Format a chunking and the GB that it needs as a table cell."""
    text = str(chunking.micro_batch or ('views' if chunking.recompute else 'all'))
    text += ', blocks' if chunking.recompute_blocks else ''
    return f'{text}: {chunking.needed_bytes / 1e9:.1f}' + (
        '' if chunking.fits else ' (over)'
    )


def main() -> None:
    """Print a Markdown table row for each config and number of GPUs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('configs', nargs='+')
    parser.add_argument('--gpus', type=int, nargs='+', default=[1, 8])
    args = parser.parse_args()
    with distributed_context() as device:
        for config in args.configs:
            for count, chunkings in choices(config, args.gpus, device):
                cells = [f'`{config}`', str(count), *map(describe, chunkings)]
                if get_rank() == 0:
                    print(f'| {" | ".join(cells)} |', flush=True)
            gc.collect()


if __name__ == '__main__':
    main()
