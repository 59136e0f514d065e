"""What a masked, dense or distilled method needs, tried with methods of our own."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SMALL_VIT,
    assert_same_weights,
    last_checkpoint,
    log_of,
    on_ranks,
    random_view,
    scrambled,
    train_small,
    with_hook,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import selfsup
from selfsup import UserError
from selfsup.checkpoints.frozen_encoder import FrozenEncoder
from selfsup.datasets import Sampler
from selfsup.models import Algorithm, Backbone, Branch, Encoder, Teacher
from selfsup.models.backbones import build_backbone
from selfsup.registry import MODELS
from selfsup.structures import View
from selfsup.transforms import BlockMask, Preprocess, RandomMask

VITS = {
    'ours': dict(type='MaskedViT', arch=SMALL_VIT, img_size=16, patch_size=4),
    'timm': dict(
        type='timm.vit_tiny_patch16_224',
        img_size=16,
        patch_size=4,
        depth=1,
        embed_dim=12,
    ),
    'timm, any size': dict(
        type='timm.vit_tiny_patch16_224',
        patch_size=4,
        depth=1,
        embed_dim=12,
        reg_tokens=2,
        dynamic_img_size=True,
    ),
    'mmpretrain': dict(
        type='mmpretrain.VisionTransformer', arch=SMALL_VIT, img_size=16, patch_size=4
    ),
}
CONVNETS = {
    'resnet': dict(type='ResNet', depth=10, width=1 / 16, cifar_stem=True),
    'plain': dict(type='ConvNet', channels=[4, 8], strides=[2, 2]),
}


def branch_of(cfg):
    return Branch(scrambled(build_backbone(cfg)), nn.Identity()).double().eval()


@pytest.fixture
def view():
    return random_view(2, 3, 16, torch.float64)


@pytest.mark.parametrize('name', VITS | CONVNETS)
def test_all_outputs_come_from_one_pass_and_agree(name, view):
    branch = branch_of((VITS | CONVNETS)[name])
    branch.extract(view, 'maps')  # mmpretrain's grid is found on first use.
    with FlopCounterMode(display=False) as together:
        found = branch.extract(view, 'pooled', 'patches', 'maps')
    with FlopCounterMode(display=False) as alone:
        patches = branch.extract(view, 'patches')
    assert together.get_total_flops() == alone.get_total_flops()
    assert not hasattr(patches, 'pooled')
    torch.testing.assert_close(found.pooled, branch(view))
    last = found.maps[max(found.maps)]
    assert last.shape[2:] == (16 // max(found.maps),) * 2
    torch.testing.assert_close(last.flatten(2).mT, patches.patches)


@pytest.mark.parametrize('name', VITS)
@pytest.mark.parametrize('replaces', [False, True])
def test_hidden_patches_do_not_reach_the_outputs(name, replaces, view):
    branch = branch_of(VITS[name])
    mask = branch.draw_mask(RandomMask(0.75), view)
    if replaces:
        mask = mask.with_token(torch.randn(branch.backbone.out_channels).double())
    hidden = (
        mask.hidden.view(2, 3, 1, 4, 4).repeat_interleave(4, 3).repeat_interleave(4, 4)
    )
    found, other_hidden, other_visible = (
        branch.extract(view._replace(images=view.images + change), 'patches', mask=mask)
        for change in (0, hidden, ~hidden)
    )
    assert found.patches.shape[:2] == (6, 16 if replaces else 4)
    assert torch.equal(found.patches, other_hidden.patches)
    assert not torch.allclose(found.patches, other_visible.patches)


def test_the_mask_token_takes_a_patchs_place_before_positions_are_added(view):
    branch = branch_of(VITS['ours'])
    mask = branch.draw_mask(BlockMask(0.5), view)
    # A black patch is embedded as the bias.
    token = branch.backbone.patch_embed.projection.bias
    hidden = (
        mask.hidden.view(2, 3, 1, 4, 4).repeat_interleave(4, 3).repeat_interleave(4, 4)
    )
    expected = branch(view._replace(images=view.images * ~hidden))
    torch.testing.assert_close(branch(view, mask=mask.with_token(token)), expected)
    with pytest.raises(UserError, match='with_token'):
        branch(view, mask=mask)


@pytest.mark.parametrize('replaces', [False, True])
def test_chunks_give_the_same_outputs_and_gradients(replaces, view):
    whole = branch_of(VITS['ours'] | dict(drop_path_rate=0.5)).train()
    chunked, results = copy.deepcopy(whole), []
    chunked.micro_batch = 2
    decoder, token = (
        nn.Linear(16, 5).double(),
        torch.randn(16).double().requires_grad_(),
    )
    for branch in (whole, chunked):
        mask = branch.draw_mask(RandomMask(0.5), view)
        mask = mask.with_token(token) if replaces else mask
        found = branch.extract(view, 'pooled', 'patches', mask=mask)
        decoded = branch.run_in_chunks(decoder, view, found.patches)
        weights = [*branch.parameters(), *decoder.parameters(), token]
        loss = decoded.sin().sum() + found.pooled.cos().sum()
        results.append(
            (decoded, torch.autograd.grad(loss, weights, materialize_grads=True))
        )
    torch.testing.assert_close(*results)


def test_extracting_uses_the_runs_precision_and_returns_fp32():
    branch, view = branch_of(CONVNETS['plain']).float(), random_view(1, 2, 16)
    exact = branch.extract(view, 'maps').maps[4]
    branch.precision = 'bf16'
    rough = branch.extract(view, 'maps').maps[4]
    assert rough.dtype == torch.float32 and not torch.equal(rough, exact)
    torch.testing.assert_close(rough, exact, atol=0.1, rtol=0.05)


def test_a_backbone_with_two_methods_updates_batch_norm_once(view):
    class Own(Backbone):
        out_channels = 3

        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(3)

        def forward(self, images):
            return self.norm(images).mean((2, 3))

        def feature_maps(self, images):
            return {1: self.norm(images)}

    branch = Branch(Own(), nn.Identity()).double()
    assert branch.extract(view, 'pooled', 'patches').patches.shape == (6, 256, 3)
    assert branch.backbone.norm.num_batches_tracked == 1


def test_a_teacher_takes_its_students_options_and_has_no_drop_path(view):
    student = branch_of(VITS['ours'] | dict(drop_path_rate=0.9))
    teacher = Teacher(student, 0.9).train()
    assert torch.equal(teacher(view, mask_ratio=0.5), student(view, 0.5))
    patches = teacher.extract(view, 'patches').patches
    assert torch.equal(patches, student.extract(view, 'patches').patches)
    assert not patches.requires_grad


@pytest.mark.parametrize('size', [16, 32])
def test_a_frozen_encoder_gets_its_own_normalisation_and_size(size):
    own = Preprocess(size, size, mean=(0.2, 0.5, 0.7), std=(0.1, 0.3, 0.5))
    backbone = scrambled(build_backbone(CONVNETS['plain']))
    frozen = FrozenEncoder(Encoder(backbone, CONVNETS['plain'], own, 'mine', 'given'))
    frozen.set_preprocess(runs := Preprocess(16, 16))
    pixels = torch.randint(256, (4, 16, 16, 3), dtype=torch.uint8)
    unit = F.interpolate(pixels.movedim(3, 1) / 255, size, mode='bilinear')
    mean, std = torch.tensor([own.mean, own.std])[..., None, None]
    found = frozen.train()(View(runs.normalize(pixels)[None], torch.zeros(1, 4).long()))
    torch.testing.assert_close(
        found, backbone((unit - mean) / std), atol=1e-4, rtol=1e-4
    )
    assert not found.requires_grad


class Distil(Algorithm):
    """Matches a frozen network's patches, and its own teacher's under a block mask."""

    required_views = ('view1', 'view2')
    init_branches = ('online',)

    def __init__(self, backbone, target):
        super().__init__(backbone)
        self.target = MODELS.build(target)
        self.teacher = Teacher(self.online, 1.0)
        self.token = nn.Parameter(torch.randn(self.embed_channels))
        self.match = nn.Linear(self.embed_channels, self.target.out_channels)
        self.mask_generators = {'view1': BlockMask()}

    def loss(self, batch):
        view = batch['views']['view1']
        mask = self.online.draw_mask(self.mask_generators['view1'], view)
        ours = self.online.extract(view, 'patches', mask=mask.with_token(self.token))
        theirs = self.target.extract(view, 'patches').patches
        self.watch(view, ours.patches.mean(1), ours.patches[:, 0])
        loss = F.mse_loss(self.match(ours.patches), theirs)
        loss = loss + F.mse_loss(
            ours.patches, self.teacher.extract(view, 'patches').patches
        )
        return {'loss': loss, 'left_edge': view.box[..., 0].mean()}


@pytest.fixture
def distil(images, tmp_path):
    """Train `Distil` with a stored ConvNet as its target."""

    def save_target(seed):
        (path := tmp_path / 'target.pth').unlink(missing_ok=True)
        torch.manual_seed(seed)
        config = CONVNETS['plain']
        target = Encoder(
            scrambled(build_backbone(config)), config, Preprocess(32, 32), '', 'x'
        )
        selfsup.convert(target, 'selfsup', path)

    def train(name, options=None, **arguments):
        target = dict(type='FrozenEncoder', weights=str(tmp_path / 'target.pth'))
        model = dict(type=Distil, backbone=VITS['ours'], target=target)
        own = {'model': model, 'optim_wrapper.optimizer': dict(type='SGD', lr=0.1)}
        own |= {
            'train_dataloader.num_workers': 0,
            'preprocess': dict(resize=32, crop=32),
        }
        how = dict(batch_size=8, epochs=2, precision='fp32') | arguments
        own |= options or {}
        return selfsup.train(
            'byol/tiny', data=images, work_dir=tmp_path / name, cfg_options=own, **how
        )

    save_target(0)
    train.save_target = save_target
    return train


def test_a_dense_distillation_is_the_same_on_two_ranks_and_in_chunks(
    distil, tmp_path, float64
):
    on_ranks(2, tmp_path, distil, 'two', {'micro_batch': 3})
    assert_same_weights(distil('one'), tmp_path / 'two', atol=1e-7)
    assert 'left_edge' in log_of(tmp_path / 'one')


def test_a_frozen_network_is_not_stored_and_must_not_change(distil, tmp_path):
    first = distil('first')
    saved = last_checkpoint(first)
    assert [k for k in saved['state_dict'] if 'target' in k] == ['target._extra_state']
    assert set(saved['encoder']['branches']) == {'online', 'teacher'}
    (tmp_path / 'rest').mkdir()
    shutil.copy(first / 'step_3.pth', tmp_path / 'rest')
    assert_same_weights(first, distil('rest', resume=True), atol=0)
    distil.save_target(1)
    with pytest.raises(UserError, match=r'target\.pth'):
        distil('rest', resume=True)


def test_init_fills_only_the_branches_that_the_algorithm_names(distil):
    start = selfsup.load(distil('first'))
    still = {'optim_wrapper.optimizer.lr': 0}
    run = distil('second', still, init=start)
    assert selfsup.load(run).fingerprint() == start.fingerprint()
    assert selfsup.load(run, branch='teacher').fingerprint() != start.fingerprint()


def test_the_monitors_watch_what_the_algorithm_names(distil, hard, monkeypatch):
    def constant(self, view, features, embeddings):
        Algorithm.watch(self, view, features, torch.ones_like(embeddings))

    options = {
        'default_hooks.collapse.interval': 5,
        'default_hooks.monitor.probe': True,
    }
    how = dict(val_data=hard['val_data'], epochs=2)
    healthy = log_of(distil('healthy', options, **how))
    assert 'probe_top1' in healthy and 'COLLAPSE' not in healthy
    monkeypatch.setattr(Distil, 'watch', constant)
    assert 'COLLAPSE' in log_of(distil('constant', options, **how))


def test_a_sampler_gets_the_data_set(images, tmp_path):
    class OneClassABatch(Sampler):
        def batch(self, step):
            return (self.dataset.labels == step % 3).nonzero()[0]

    seen = []
    hook = with_hook(
        before_train_iter=lambda *_, **step: seen.append(step['data_batch']['label'])
    )
    sampler = {'train_dataloader.sampler': dict(type=OneClassABatch)}
    train_small('byol/tiny', images, tmp_path, sampler | hook, epochs=1)
    assert [each.unique().tolist() for each in seen] == [[0], [1], [2]]
