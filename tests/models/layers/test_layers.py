import copy

import pytest
import torch
from helpers import SMALL_VIT, random_view

from selfsup.models.backbones import MaskedViT
from selfsup.models.branch import Branch
from selfsup.models.layers import DropPath, Teacher
from selfsup.models.layers.drop_path import draw_drop_paths
from selfsup.models.necks import MLPNeck
from selfsup.ops.schedules import Progress


def branch(**options):
    return Branch(MaskedViT(SMALL_VIT, 16, 4, **options), MLPNeck(16, [8], 4)).double()


def outcome(model, output):
    (output * torch.arange(output.numel()).sin().view_as(output)).sum().backward()
    return output, [p.grad for p in model.parameters()], list(model.buffers())


def test_chunks_give_the_whole_batchs_result_with_masks_and_drop_path():
    whole, view = branch(drop_path_rate=0.5), random_view(2, 7, 16, torch.float64)
    chunked = copy.deepcopy(whole)
    chunked.micro_batch = 3
    sizes = []
    chunked.backbone.ln1.register_forward_hook(lambda m, x, y: sizes.append(len(y)))
    torch.testing.assert_close(*(outcome(b, b(view, 0.4)) for b in (whole, chunked)))
    assert sizes[:3] == [4, 4, 6]


def test_recomputing_a_chunk_does_not_update_batch_norm_again():
    by_hand, view = branch(stem_channels=[4, 4]), random_view(1, 6, 16, torch.float64)
    chunked = copy.deepcopy(by_hand)
    chunked.micro_batch = 3
    features = torch.cat([by_hand.backbone(half) for half in view.images[0].split(3)])
    expected = outcome(by_hand, by_hand.neck(features))
    torch.testing.assert_close(outcome(chunked, chunked(view)), expected)
    assert chunked.backbone.patch_embed.convs[1].num_batches_tracked == 2


def test_bf16_stays_inside_the_branch():
    model, seen = branch().float(), []
    model.precision = 'bf16'
    model.neck.register_forward_hook(lambda m, x, y: seen.append(y.dtype))
    assert model(random_view(1, 4, 16)).dtype == torch.float32
    assert seen == [torch.bfloat16]


def test_drop_path_drops_its_share_of_samples_and_keeps_the_mean():
    layers = [DropPath(0.25), DropPath(0.25)]
    draw_drop_paths(layers, torch.arange(8000))
    first, second = (layer(torch.ones(8000, 2)) for layer in layers)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=0.02)
    assert (first + second == 0).float().mean().item() == pytest.approx(
        1 / 16, abs=0.01
    )
    assert layers[0].eval()(torch.ones(3)).tolist() == [1, 1, 1]


def test_the_teacher_averages_parameters_and_keeps_its_own_statistics():
    student = branch()
    teacher = Teacher(student, momentum=0.9)
    before = copy.deepcopy(teacher.branch.state_dict())
    for tensor in student.state_dict().values():
        tensor += 1
    teacher.update(Progress(0, 1000, 1))
    parameters = dict(student.named_parameters())
    expected = {k: v + 0.1 if k in parameters else v for k, v in before.items()}
    torch.testing.assert_close(dict(teacher.branch.state_dict()), expected)
    assert not teacher(random_view(1, 2, 16, torch.float64)).requires_grad


@pytest.mark.parametrize(
    ('start', 'total', 'used'),
    [(0.996, 10_000, 0.996), (0.996, 200, 0.95), (0.996, 5, 0), (1, 200, 1)],
)
def test_the_teachers_horizon_is_at_most_a_tenth_of_the_run(start, total, used):
    teacher = Teacher(branch(), dict(start=start, end=1, curve='linear'))
    assert teacher.momentum(Progress(0, total, 1)) == pytest.approx(used)
    assert teacher.momentum(Progress(total, total, 1)) == 1
