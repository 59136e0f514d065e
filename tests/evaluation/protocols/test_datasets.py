"""Each shipped data set config, on a small copy of the published layout."""

import json
import pickle

import numpy as np
import pytest
from helpers import ROOT, picture, save
from mmpretrain import datasets
from scipy.io import savemat

import selfsup
from selfsup import UserError

PARTS = {
    'train': range(8),
    'val': range(8, 12),
    'trainval': range(12),
    'test': range(12, 18),
}


def image(number):
    """Even numbers are class 0 and red, odd ones class 1 and green."""
    pixels = picture(number, 32, 32) // 8
    pixels[..., number % 2] += 200
    return pixels


def write(root, file, lines):
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    (root / file).write_text('\n'.join(lines))


def listed(root, folder, name, lists, line):
    for number in range(18):
        save(root / folder / name(number), image(number))
    for file, part in lists.items():
        write(root, file, map(line, PARTS[part]))


def food101(root):
    def stem(n):
        return f'{datasets.Food101.METAINFO["classes"][n % 2]}/{n}'

    lists = {'meta/train.txt': 'trainval', 'meta/test.txt': 'test'}
    listed(root, 'images', lambda n: f'{stem(n)}.jpg', lists, stem)


def sun397(root):
    def name(n):
        return f'a/{["abbey", "airplane_cabin"][n % 2]}/{n}.jpg'

    lists = {
        'Partitions/Training_01.txt': 'trainval',
        'Partitions/Testing_01.txt': 'test',
    }
    listed(root, 'SUN397', name, lists, lambda n: f'/{name(n)}')


def aircraft(root):
    names = datasets.FGVCAircraft.METAINFO['classes']
    lists = {f'data/images_variant_{part}.txt': part for part in PARTS}
    listed(root, 'data/images', '{}.jpg'.format, lists, lambda n: f'{n} {names[n % 2]}')


def pets(root):
    lists = {f'annotations/{part}.txt': part for part in PARTS}
    listed(root, 'images', '{}.jpg'.format, lists, lambda n: f'{n} {n % 2 + 1} 1 1')


def caltech101(root):
    lists = {'meta/train.txt': 'trainval', 'meta/test.txt': 'test'}
    folder = '101_ObjectCategories'
    listed(root, folder, '{}.jpg'.format, lists, lambda n: f'{n}.jpg {n % 2}')


def voc07(root):
    lists = {f'ImageSets/Main/{part}.txt': part for part in PARTS}
    listed(root, 'JPEGImages', '{}.jpg'.format, lists, str)
    tag = '<object><name>{}</name><difficult>{}</difficult></object>'.format
    for n in range(18):
        # Counting the difficult object, either way, would spoil the perfect score.
        name = ['cat', 'dog'][n % 2]
        objects = tag(name, int(n == 14)) + tag('cat', 1) * (n == 13)
        write(root, f'Annotations/{n}.xml', [f'<annotation>{objects}</annotation>'])


def flowers102(root):
    listed(root, 'jpg', lambda n: f'image_{n + 1:05}.jpg', {}, None)
    savemat(root / 'imagelabels.mat', {'labels': np.arange(18) % 2 + 1})
    keys = dict(trnid='train', valid='val', tstid='test')
    savemat(root / 'setid.mat', {k: np.array(PARTS[p]) + 1 for k, p in keys.items()})


def dtd(root):
    listed(root, 'images', '{}.jpg'.format, {}, None)
    names = np.array([f'{n}.jpg' for n in range(18)], object)
    fields = {
        'name': names,
        'class': np.arange(18) % 2 + 1,
        'set': np.repeat([1, 2, 3], [8, 4, 6]),
    }
    (root / 'imdb').mkdir()
    savemat(root / 'imdb/imdb.mat', {'images': fields})


def cars(root):
    listed(root, 'car_ims', '{}.jpg'.format, {}, None)
    rows = [(f'car_ims/{n}.jpg', n % 2 + 1, int(n >= 12)) for n in range(18)]
    types = [(name, object) for name in ('relative_im_path', 'class', 'test')]
    savemat(root / 'cars_annos.mat', {'annotations': np.array(rows, types)})


def birdsnap(root):
    for n in range(18):
        save(root / ('train' if n < 12 else 'test') / f'{n % 2}/{n}.jpg', image(n))


def inaturalist(root):
    listed(root, 'train_val', '{}.jpg'.format, {}, None)
    for name, part in dict(train='trainval', val='test').items():
        images = [dict(id=n + 7, file_name=f'train_val/{n}.jpg') for n in PARTS[part]]
        kinds = [dict(image_id=n + 7, category_id=n % 2 * 10) for n in PARTS[part]]
        text = json.dumps(dict(images=images, annotations=kinds[::-1]))
        for year in (2018, 2019):
            write(root, f'{name}{year}.json', [text])


def cifar(root):
    for kind in (datasets.CIFAR10, datasets.CIFAR100):
        (root / kind.base_folder).mkdir()
        for files, part in [(kind.train_list, 'trainval'), (kind.test_list, 'test')]:
            shares = np.array_split(PARTS[part], len(files))
            for (name, _), numbers in zip(files, shares, strict=True):
                data = np.stack([image(n).transpose(2, 0, 1).ravel() for n in numbers])
                batch = dict(data=data, labels=list(numbers % 2))
                (root / kind.base_folder / name).write_bytes(pickle.dumps(batch))


inat18 = inat19 = inaturalist
cifar10 = cifar100 = cifar
SHIPPED = sorted(p.stem for p in (ROOT / 'configs/benchmarks/datasets').glob('*.py'))


@pytest.mark.parametrize('name', SHIPPED)
@pytest.mark.slow
def test_each_published_layout_is_read(name, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.cifar, 'check_md5', lambda *_: True)
    globals()[name](tmp_path)
    options = dict(data=tmp_path, dataset=name, cfg_options=dict(l2=[0.1, 1]))
    result = selfsup.evaluate('logistic', trained, **options)
    assert (result['data']['images'], result['val_data']['images']) == (12, 6)
    assert result[result['metric']] == 100
    if name in ('dtd', 'aircraft', 'flowers102', 'voc07'):
        assert result['held_out'] == 4
    per_class = ('aircraft', 'pets', 'caltech101', 'flowers102')
    assert (result['metric'] == 'mean_per_class') == (name in per_class)
    with pytest.raises((UserError, OSError), match=str(tmp_path / 'elsewhere')):
        selfsup.evaluate('logistic', trained, data=tmp_path / 'elsewhere', dataset=name)


def test_several_labels_can_be_fine_tuned_on_but_not_voted_on(trained, tmp_path):
    voc07(tmp_path)
    voc = dict(data=tmp_path, dataset='voc07')
    options = dict(lr=1e-2, num_workers=0, epochs=20)
    result = selfsup.evaluate(
        'finetune', trained, **voc, work_dir=tmp_path / 'run', cfg_options=options
    )
    assert result['mAP'] == 100
    with pytest.raises(UserError, match='several classes'):
        selfsup.evaluate('knn', trained, **voc)
