"""What a step costs beside its kernels, counted on the simulated GPU."""

import pytest
import torch
from helpers import METHODS, train_small, with_hook, write_classes

from selfsup.config import load_config


def counting(counts):
    """Options for a hook that notes the counters' growth from each step to the next."""
    from simulated_cuda import GPU

    def note(self, runner):
        counts.append((GPU.waits.copy(), GPU.collectives.copy(), GPU.uploads.copy()))
        for counter in (GPU.waits, GPU.collectives, GPU.uploads):
            counter.clear()

    return with_hook(between_steps=note) | {
        'default_hooks.checkpoint': None,
        'default_hooks.monitor': None,
        'default_hooks.collapse.interval': 5,  # so that it looks at every step
    }


@pytest.mark.slow
@pytest.mark.parametrize('ranks', [1, 2])
@pytest.mark.parametrize('method', METHODS)
def test_each_method_waits_for_the_gpu_once_in_a_step(
    method, ranks, simulated, images, tmp_path
):
    def check():
        counts = []
        options = counting(counts) | {'micro_batch': 4 // ranks}
        train_small(f'{method}/tiny', images, tmp_path / method, options, epochs=1)
        for waits, _, uploads in counts[2:]:  # DDP reorders its buckets in step 2.
            assert waits.total() == 1, (method, waits)
            assert uploads['main'] < 8 * 24 * 24 * 3 // ranks  # less than a view
        assert counts[0][2]['other'] > 0

    simulated.run(check, ranks)


@pytest.mark.slow
@pytest.mark.parametrize('ranks', [2, 4])
def test_byol_resnet50_makes_at_most_170_collectives(ranks, simulated, tmp_path):
    """The networks have their full size, since DDP's buckets count too.

    A rank's batch is one chunk, as the recipe's is on 8 ranks.
    """

    def check():
        counts, model = [], load_config('byol/resnet50').to_dict()['model']
        options = {f'views.view{n}.transforms.0.size': 32 for n in (1, 2)}
        options |= counting(counts) | {
            'model.backbone': dict(model['backbone'], width=1),
            'model.neck': model['neck'],
            'model.head': model['head'],
            'micro_batch': None,
        }
        data = tmp_path / 'data'
        how = dict(batch_size=2 * ranks, epochs=1)
        train_small('byol/resnet50', data, tmp_path / 'run', options, **how)
        waits, collectives, _ = counts[-1]
        assert waits.total() == 1
        assert 3 * 53 < collectives.total() <= 170, collectives

    write_classes(tmp_path / 'data', per_class=2 * ranks)
    simulated.run(check, ranks)


def test_the_simulation_refuses_what_cuda_refuses(simulated):
    def check():
        from simulated_cuda import GPU

        ones = torch.ones(3, device='cuda')
        with pytest.raises(RuntimeError, match='same device'):
            ones + torch.ones(3)
        with pytest.raises(TypeError, match='numpy'):
            ones.numpy()
        with pytest.raises(RuntimeError, match='wrong device'):
            torch.distributed.all_reduce(torch.ones(3))
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1000, device='cuda')
        GPU.waits.clear()
        assert (ones * torch.tensor(2)).tolist() == [2, 2, 2]
        assert len(ones[ones > 0]) == ones.sum().item()
        assert GPU.waits.total() == 3

    simulated.run(check, ranks=2, memory=1000)
