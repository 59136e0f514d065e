"""`--image-size` on every verb."""

import numpy as np
import pytest
import timm
import torch
from helpers import last_checkpoint, picture, quick_train, with_hook, write_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional as TF

import selfsup
from selfsup import UserError
from selfsup.cli.main import main
from selfsup.config import load_config, load_transfer_config, values_of
from selfsup.config.image_size import resized_views, transfer_size_options
from selfsup.sizes import check_size
from selfsup.transforms import Preprocess, RandomResizedCrop

sides = st.integers(1, 60)


@pytest.mark.parametrize(
    'given, size',
    [(98, 98), ('98', 98), ('64x32', (64, 32)), ([64, 32], (64, 32)), ('7X7', 7)],
)
def test_sizes_are_read(given, size):
    assert check_size('size', given) == size


@pytest.mark.parametrize('bad', [0, '0x4', '4x', '-3', 2.5, (1, 2, 3), True, 'big'])
def test_bad_sizes_are_refused(bad):
    with pytest.raises(UserError, match='--image-size must be'):
        check_size('--image-size', bad)


def test_small_views_and_blur_scale_in_proportion():
    views = values_of(load_config('dino/vit_s'))['views']
    once = resized_views(views, 112)
    steps = [step for view in once.values() for step in view['transforms']]
    assert {step['size'] for step in steps if 'size' in step} == {112, 48}
    assert {step['sigma'] for step in steps if 'sigma' in step} == {(0.05, 1.0)}
    assert resized_views(once, 112) == once


def test_a_view_without_a_size_is_refused():
    views = dict(one=dict(transforms=[dict(type='RandomFlip')]))
    with pytest.raises(UserError, match=r'cannot scale views\.one'):
        resized_views(views, 32)


@given(sides, sides, sides, sides)
def test_the_test_view_has_the_size_for_any_image(rows, columns, height, width):
    view = Preprocess().resized((height, width))
    assert view.test_view(np.zeros((rows, columns, 3), 'u1')).shape[:2] == view.shape


def test_an_oblong_test_view_is_not_stretched():
    image = picture(0, 96, 120)
    expected = TF.center_crop(TF.resize(Image.fromarray(image), [48, 60]), [42, 21])
    view = Preprocess(resize=(48, 24), crop=(42, 21)).test_view(image)
    assert np.abs(view.astype(int) - np.array(expected)).max() <= 1


def test_oblong_crops_keep_the_shape_of_their_output():
    crop = RandomResizedCrop((64, 32), scale=(0.1, 0.3), ratio=(1, 1))
    *_, height, width = crop.draw_box(500, 500)
    assert height == pytest.approx(2 * width, abs=2)


def test_an_oblong_run_trains_resumes_and_keeps_its_size(images, tmp_path):
    shapes = {}

    def note(self, runner, batch_idx, data_batch):
        shapes.update({n: v.images.shape[-2:] for n, v in data_batch['views'].items()})

    run = quick_train(
        images, tmp_path, with_hook(before_train_iter=note), image_size='64x32'
    )
    assert shapes == dict(anchor=(64, 32), target=(64, 32), focal=(32, 16))
    assert selfsup.load(run).preprocess(picture(0)).shape == (3, 64, 32)
    step = last_checkpoint(run)['step']
    quick_train(images, tmp_path, image_size=(64, 32), resume=True)
    assert last_checkpoint(run)['step'] == step
    with pytest.raises(UserError, match='image_size'):
        quick_train(images, tmp_path, resume=True)


def test_embed_eval_and_load_use_the_same_view(trained, images, tmp_path):
    out = tmp_path / 'features.npz'
    size = ['--image-size', '48x24', '--precision', 'fp32']
    main(['embed', str(trained), str(images), '--out', str(out), *size])
    saved, encoder = np.load(out), selfsup.load(trained, image_size=(48, 24))
    inputs = encoder.preprocess(images / saved['paths'][0])
    assert inputs.shape == (3, 48, 24)
    expected = encoder(inputs[None])[0].detach()
    np.testing.assert_allclose(saved['features'][0], expected, atol=1e-5)
    sets = dict(data=images, val_data=write_classes(tmp_path / 'val', 2, seed=5))
    result = selfsup.evaluate('knn', trained, image_size='48x24', **sets)
    assert result['preprocess']['crop'] == [48, 24]


def test_timm_reads_an_oblong_test_view(tmp_path):
    out = tmp_path / 'model'
    selfsup.convert('random:simsiam/resnet50', 'timm', out, image_size='112x56')
    model = timm.create_model(f'local-dir:{out}', pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    image = Image.fromarray(picture(0, 256, 192))
    ours = selfsup.load(out).preprocess(image)
    torch.testing.assert_close(ours, transform(image), atol=0.04, rtol=0)
    with pytest.raises(UserError, match='needs a square test view'):
        selfsup.convert(out, 'transformers', tmp_path / 'other')


def test_transfer_sizes_scale_with_the_test_view():
    cfg = values_of(load_transfer_config('small_detection'))
    options = transfer_size_options(cfg, 128)
    assert options['test_view'] == dict(short_side=128, max_side=224)
    assert options['pipeline'][0]['min_size'] == [104, 112, 120, 128]
    assert transfer_size_options(cfg, (128, 300))['pipeline'][0]['max_size'] == 300
    with pytest.raises(UserError, match='keeps the size'):
        transfer_size_options(values_of(load_transfer_config('voc_fcn')), 128)
