import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfsup import UserError
from selfsup.ops.schedules import Progress, Schedule, as_schedule


def test_warmup_and_cosine_equal_torchs_schedulers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    schedulers = torch.optim.lr_scheduler
    parts = [
        schedulers.LinearLR(optimizer, 0.25, total_iters=10),
        schedulers.CosineAnnealingLR(optimizer, T_max=240, eta_min=0.1),
    ]
    theirs = schedulers.SequentialLR(optimizer, parts, milestones=[10])
    ours = Schedule(2.0, 0.1, warmup_epochs=2, warmup_start=0.5, stretch=1.25)
    for update in range(200):
        assert ours(Progress(update, 200, 5)) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@given(st.integers(1, 5000), st.floats(0, 100))
def test_warmup_takes_at_most_a_tenth_of_the_run(total, epochs):
    schedule = Schedule(warmup_epochs=epochs)
    assert schedule(Progress(total // 10, total, 7)) == 1


def test_by_epoch_holds_the_value_of_the_epochs_start():
    stepped, smooth = Schedule(end=0, by_epoch=True), Schedule(end=0)
    assert stepped(Progress(29, 100, 10)) == smooth(Progress(20, 100, 10))


def test_a_number_is_a_constant_and_a_typo_is_named():
    assert as_schedule('x', 0.3)(Progress(5, 10, 1)) == 0.3
    with pytest.raises(UserError, match=r"x: Unknown option 'ned'.*'end'"):
        as_schedule('x', dict(ned=1))
