"""Arrays, data sets and modules in place of paths and names."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    last_checkpoint,
    on_ranks,
    quick_train,
)
from PIL import Image
from torch import nn

import selfsup
from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.evaluation.protocols import Protocol
from selfsup.models.algorithms import BYOL
from selfsup.models.backbones import ConvNet
from selfsup.registry import PROTOCOLS

FP32 = dict(precision='fp32')
SMALL = dict(
    cfg_options={'preprocess.resize': 32, 'preprocess.crop': 32, 'num_workers': 0}
)


def hugging_face(paths, labels):
    import datasets

    names = sorted(set(labels))
    features = dict(img=datasets.Image(), kind=datasets.ClassLabel(names=names))
    columns = dict(img=paths, kind=[names.index(label) for label in labels])
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def torchvision_folder(root, **options):
    from torchvision import datasets

    return datasets.ImageFolder(root, **options)


def forms_of(root):
    """Functions that give a folder's images and labels as each kind of object."""
    folder = ImageFolder(root)
    paths = [*map(folder.path, range(len(folder)))]
    names = [folder.classes[label] for label in folder.labels]
    array = np.stack([*map(folder.read, range(len(folder)))])
    return {
        'array': lambda: (array, names),
        'tensor': lambda: (torch.from_numpy(array).movedim(3, 1), np.array(names)),
        'paths': lambda: (paths, names),
        'PIL images': lambda: ([*map(Image.open, paths)], names),
        'torchvision': lambda: torchvision_folder(root),
        'list of pairs': lambda: [*zip(array, names, strict=True)],
        'Hugging Face': lambda: hugging_face(paths, names),
    }


FORMS = [
    'array',
    'tensor',
    'paths',
    'PIL images',
    'torchvision',
    'list of pairs',
    'Hugging Face',
]


def own_module():
    return nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU())


@pytest.mark.parametrize('form', FORMS)
def test_an_object_embeds_and_scores_as_its_folder_does(form, trained, hard):
    objects = {key: forms_of(root)[form]() for key, root in hard.items()}
    ours, expected = (
        selfsup.embed(trained, x['val_data'], **FP32) for x in (objects, hard)
    )
    for key in ('features', 'labels', 'classes'):
        np.testing.assert_array_equal(ours[key], expected[key])
    scores = (
        selfsup.evaluate('knn', trained, **x, **FP32)['top1'] for x in (objects, hard)
    )
    assert len(set(scores)) == 1


def test_embed_returns_the_labels_of_the_rows_that_it_keeps(trained, images):
    paths, names = forms_of(images)['paths']()
    found = selfsup.embed(trained, (['missing.png', *paths[1:]], names))
    assert found['classes'][found['labels']].tolist() == names[1:]
    assert found['paths'].tolist() == paths[1:]
    assert set(selfsup.embed(trained, paths)['labels']) == {-1}


def test_an_array_trains_as_its_folder_does_on_two_ranks(images, hard, tmp_path):
    array, val_data = (
        forms_of(images)['array'](),
        forms_of(hard['val_data'])['paths'](),
    )
    before, workers = array[0].copy(), {'train_dataloader.num_workers': 1}
    on_ranks(
        2,
        tmp_path,
        lambda: quick_train(array, tmp_path / 'array', workers, val_data=val_data),
    )
    assert_same_weights(
        tmp_path / 'array', quick_train(images, tmp_path / 'folder'), 5e-5
    )
    assert (array[0] == before).all() and array[0].flags.writeable
    assert (
        'kNN'
        in selfsup.report(tmp_path / 'array', data=array, val_data=val_data).read_text()
    )
    with pytest.raises(UserError, match='different contents'):
        quick_train((array[0][:, ::-1], array[1]), tmp_path / 'array', resume=True)


def test_two_arrays_of_one_shape_are_not_taken_for_one_set(trained, hard):
    images, names = forms_of(hard['data'])['array']()
    others = images.copy()
    others[1::2] = 255 - others[1::2]
    with pytest.raises(UserError, match='same images'):
        selfsup.evaluate('knn', trained, data=(images, names), val_data=(others, names))


def normalised(root):
    from torchvision import transforms

    steps = [transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]
    return torchvision_folder(root, transform=transforms.Compose(steps))


@pytest.mark.parametrize(
    ('make', 'words'),
    [
        (lambda root: np.zeros((48, 64, 3), 'u1'), 'in a list'),
        (lambda root: (np.zeros((4, 48, 64, 3), 'u1'), [0, 1]), '4 images'),
        (lambda root: [], 'empty'),
        (lambda root: iter([1]), 'indexed'),
        (lambda root: [1, 2], 'not an image'),
        (normalised, 'Normalize'),
    ],
)
def test_an_unclear_object_is_refused(make, words, trained, images):
    with pytest.raises(UserError, match=words):
        selfsup.embed(trained, make(images))


def test_a_loaded_encoder_is_weights_with_its_changes(trained, images):
    encoder = selfsup.load(trained)
    expected = selfsup.embed(trained, images, **FP32)['features']
    encoder.backbone.ln1.bias.data += 1
    found = selfsup.embed(encoder, images, **FP32)['features']
    np.testing.assert_allclose(found, expected + 1, atol=1e-5)


def test_a_module_is_weights_and_stays_as_it_is(hard, tmp_path):
    module = own_module()
    before = copy.deepcopy(module.state_dict())
    found = selfsup.embed(module, hard['data'], **FP32, **SMALL)
    encoder = selfsup.load(module)
    encoder.preprocessing = encoder.preprocessing.changed(dict(resize=32, crop=32))
    inputs = torch.stack([*map(encoder.preprocess, found['paths'])])
    with torch.no_grad():
        expected = copy.deepcopy(module).eval()(inputs).mean((2, 3))
    np.testing.assert_allclose(found['features'], expected, atol=1e-5)

    def tuned(name, rates):
        options = SMALL['cfg_options'] | dict(lr=rates, epochs=1, micro_batch=None)
        how = dict(work_dir=tmp_path / name, cfg_options=options)
        selfsup.evaluate('finetune', module, **hard, **FP32, **how)
        return next((tmp_path / name).glob('lr0.1_*'))

    # Each run of a sweep starts from the given weights.
    assert_same_weights(tuned('a', [0.01, 0.1]), tuned('b', [0.05, 0.1]), atol=0)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.training


def test_a_timm_model_brings_its_input_and_gives_features(images):
    import timm

    model = timm.create_model('test_resnet').eval()
    view = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    found = selfsup.embed(model, path := images / 'red/0.png', **FP32)['features']
    with torch.no_grad():
        maps = model.forward_features(view(Image.open(path))[None])
    np.testing.assert_allclose(found, maps.mean((2, 3)), atol=2e-3)
    assert model.num_classes == 1000


def test_a_module_is_trained_resumed_and_loaded_back(images, tmp_path):
    def train(**how):
        torch.manual_seed(0)
        how |= dict(init=own_module(), epochs=2, batch_size=8)
        options = {'train_dataloader.num_workers': 0}
        return selfsup.train(
            'byol/tiny', data=images, work_dir=tmp_path, cfg_options=options, **how
        )

    expected = last_checkpoint(train())['state_dict'][
        'online.backbone.network.0.weight'
    ].clone()
    (tmp_path / 'step_6.pth').unlink()
    train(resume=True)
    with pytest.raises(UserError, match='backbone=module'):
        selfsup.load(tmp_path)
    selfsup.load(tmp_path, backbone=(mine := own_module()))
    assert torch.equal(mine[0].weight, expected)


def test_constructors_take_built_modules(images, tmp_path):
    backbone = ConvNet([4, 8], strides=[2, 2])
    neck = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5))
    head = dict(type='BYOLHead', predictor=nn.Linear(5, 5))
    model = BYOL(backbone, neck, head, momentum=0.9)
    assert model.online.backbone is backbone and model.embed_channels == 5
    assert BYOL(own_module(), None, dict(head, predictor=None), 0.9).embed_channels == 6
    options = {'model': model, 'train_dataloader.num_workers': 0}
    selfsup.train(
        'byol/tiny',
        data=images,
        work_dir=tmp_path,
        epochs=1,
        batch_size=8,
        cfg_options=options,
    )
    torch.testing.assert_close(
        selfsup.load(tmp_path).backbone.state_dict(), backbone.state_dict()
    )


def test_a_protocol_of_ones_own(trained, hard, capsys):
    @PROTOCOLS.register_module('length', force=True)
    @dataclass
    class Length(Protocol):
        power: int = 2

        def run(self, task):
            features = self.feature_extractor(task)(task.test)
            return dict(length=features.norm(self.power, 1).mean())

    result = selfsup.evaluate(
        'length', trained, **hard, **FP32, cfg_options=dict(power=1)
    )
    features = selfsup.embed(trained, hard['val_data'], **FP32)['features']
    assert result['length'] == pytest.approx(np.abs(features).sum(1).mean())
    assert f'length: length {result["length"]:.2f}' in capsys.readouterr().out


def test_dir_lists_the_functions():
    assert {'train', 'test', 'embed', 'evaluate', 'load'} < set(dir(selfsup))
