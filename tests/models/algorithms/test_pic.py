import pytest
import torch
import torch.nn.functional as F
from helpers import on_ranks
from mmengine.dist import get_rank

from selfsup.models.heads import PICHead
from selfsup.ops.collectives import own_rows
from selfsup.ops.schedules import Progress, Schedule

SIZE, BATCH, NEGATIVES = 300, 4, 12


def error_against_dense_sgd(steps, **options):
    """Train the head beside torch's SGD on all rows, with the same sampled loss."""
    torch.manual_seed(0)
    dense = (0.01 * torch.randn(SIZE, 6)).requires_grad_()
    torch.manual_seed(0)
    head = PICHead(6, negatives=NEGATIVES, weight_decay=1e-2, **options)
    head.set_classes(SIZE)
    sgd = torch.optim.SGD([dense], momentum=0.9, weight_decay=1e-2)
    schedule = Schedule(0.03, 1e-6, warmup_epochs=steps / 10, warmup_start=3e-4)
    history = []
    for step in range(steps):
        lr = sgd.param_groups[0]['lr'] = schedule(Progress(step, steps, 1))
        batch, z = torch.randperm(SIZE)[:BATCH], torch.randn(BATCH, 6)
        classes = list({*batch.tolist(), *history[-NEGATIVES:]})
        history += batch.tolist()
        logits = F.normalize(z) @ F.normalize(dense[classes]).T / 0.2
        labels = torch.tensor([classes.index(i) for i in batch.tolist()])
        F.cross_entropy(logits, labels).backward()
        sgd.step()
        sgd.zero_grad()

        if step % 7 == 0:  # a skipped step, which must leave no trace
            head.choose_classes(torch.arange(BATCH))
        head.choose_classes(batch)
        head(own_rows(z), own_rows(batch)).backward()
        head.update(lr, loss_scale=1)
    assert len(head.table.products) <= head.table.catch_up_every
    ours = head.table.check_out(torch.arange(SIZE))
    return ((ours - dense).norm(dim=1) / dense.norm(dim=1)).max().item()


@pytest.mark.parametrize('catch_up_every', [10_000, 64])
def test_the_corrected_update_is_dense_momentum_sgd(catch_up_every, float64):
    assert error_against_dense_sgd(800, catch_up_every=catch_up_every) < 1e-10


def test_in_float32_it_is_so_to_rounding_and_without_correction_it_is_not():
    assert error_against_dense_sgd(800) < 1e-4
    assert error_against_dense_sgd(800, correct=False) > 0.1


def test_so_it_is_when_sharded_over_ranks(tmp_path, float64):
    def check():
        assert error_against_dense_sgd(100, catch_up_every=64) < 1e-10
        head = PICHead(6)
        head.set_classes(7)
        assert len(head.table.shard) == (4, 3)[get_rank()]
        assert not list(head.parameters())

    on_ranks(2, tmp_path, check)


def test_a_step_allocates_the_same_whatever_the_number_of_images():
    def allocated(size):
        head = PICHead(8, negatives=64)
        head.set_classes(size)
        with torch.profiler.profile(profile_memory=True) as profile:
            for batch in torch.arange(160).split(16):
                head.choose_classes(batch)
                head(torch.randn(16, 8), batch).backward()
                head.update(0.1, 1)
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    assert 0 < allocated(1000) == allocated(500_000)
