"""One set of scenes, written in each layout: red boxes and green discs on grey."""

import json

import cv2
import numpy as np
import pytest
from helpers import SMALL_VIT, save
from PIL import Image

from selfsup.config import load_config

SPLITS = dict(train=range(12), val=range(12, 19))
NAMES = ['box', 'disc']


def scene(number):
    """Return an image, its class map, and its objects. Every sixth has none."""
    rng = np.random.default_rng(number)
    height, width = 64 + 6 * (number % 3), 96 - 5 * (number % 2)
    image = rng.integers(90, 130, (height, width, 3), np.uint8)
    labels, objects = np.zeros((height, width), np.uint8), []
    for kind in range(2 * (number % 6 != 5)):
        side = int(rng.integers(22, 36))
        x, y = 46 * ((kind + number) % 2) + int(rng.integers(8)), int(rng.integers(26))
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        angles = np.arange(12) * np.pi / 6
        outline = (np.c_[np.cos(angles), np.sin(angles)] + 1) / 2 if kind else corners
        points = (outline * side + [x, y]).round().astype(np.int32)
        cv2.fillPoly(labels, [points], kind + 1)
        image[labels == kind + 1] = np.eye(3)[kind] * 220
        objects.append((kind, [x, y, side, side], points.ravel().tolist()))
    labels[:, -2:] = 255
    return image, labels, objects


def voc_xml(image, objects):
    tags = ''.join(
        f'<object><name>{NAMES[kind]}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}'
        f'</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>'
        for kind, (x, y, w, h), _ in objects
    )
    size = '<size><height>{}</height><width>{}</width></size>'.format(*image.shape)
    return f'<annotation>{size}{tags}</annotation>'


def put(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, str):
        path.write_text(contents)
    else:
        (
            Image.fromarray(contents) if isinstance(contents, np.ndarray) else contents
        ).save(path)


@pytest.fixture
def layout(tmp_path):
    def write(kind, root=None):
        root = root or tmp_path / kind
        for split, numbers in SPLITS.items():
            coco = dict(
                images=[],
                annotations=[],
                categories=[dict(id=7, name='disc'), dict(id=3, name='box')],
            )
            for n in numbers:
                image, labels, objects = scene(n)
                objects += [(0, [5, 5, 1, 1], [5, 5, 5, 5])] * (n == 0)  # a stray click
                if kind == 'voc':
                    save(root / f'JPEGImages/{n}.jpg', image)
                    put(root / f'Annotations/{n}.xml', voc_xml(image, objects))
                    palette = Image.fromarray(labels).convert('P')
                    palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [224] * 759)
                    put(root / f'SegmentationClass/{n}.png', palette)
                elif kind == 'coco':
                    save(root / f'{split}2017/{n}.png', image)
                    sizes = dict(height=len(image), width=image.shape[1])
                    coco['images'].append(
                        dict(id=100 + n, file_name=f'{n}.png', **sizes)
                    )
                    for k, box, points in objects:
                        box = [5, 5, 0, 0] if len(points) == 4 else box
                        about = dict(
                            id=len(coco['annotations']) + 1,
                            image_id=100 + n,
                            category_id=3 + 4 * k,
                        )
                        coco['annotations'].append(
                            dict(
                                about,
                                bbox=box,
                                segmentation=[points],
                                iscrowd=0,
                                area=box[2] ** 2,
                            )
                        )
                elif kind == 'cityscapes':
                    save(root / f'leftImg8bit/{split}/a/a_{n}_leftImg8bit.png', image)
                    ids = np.select(
                        [labels == 0, labels == 1, labels == 2], [7, 26, 33], 4
                    )
                    put(
                        root / f'gtFine/{split}/a/a_{n}_gtFine_labelIds.png',
                        np.uint8(ids),
                    )
                    put(root / f'gtFine/{split}/a/a_{n}_gtFine_color.png', image)
                else:
                    save(root / f'images/{split}/{n}.png', image)
                    millimetres = np.select(
                        [labels == 0, labels < 3], [3000, 1200], 65535 * (n % 2)
                    )
                    contents = dict(
                        maps=labels,
                        depth=np.uint16(millimetres),
                        xml=voc_xml(image, objects),
                    )[kind]
                    suffix = 'xml' if kind == 'xml' else 'png'
                    put(root / f'annotations/{split}/{n}.{suffix}', contents)
            if kind == 'voc':
                for task in ('Main', 'Segmentation'):
                    put(
                        root / f'ImageSets/{task}/{split}.txt',
                        '\n'.join(map(str, numbers)),
                    )
            elif kind == 'coco':
                put(root / f'annotations/instances_{split}2017.json', json.dumps(coco))
                put(root / f'annotations/captions_{split}2017.json', '{}')
        return root

    return write


@pytest.fixture(scope='session')
def small(tmp_path_factory):
    """WEIGHTS for a narrow ResNet and a ViT whose patches divide few sizes."""
    backbones = dict(
        resnet=dict(type='ResNet', depth=10, width=1 / 4, zero_init_residual=False),
        vit=dict(type='MaskedViT', arch=SMALL_VIT, img_size=28, patch_size=14),
    )
    home = tmp_path_factory.mktemp('small')
    for name, backbone in backbones.items():
        cfg = load_config('byol/tiny', {'model.backbone': backbone})
        cfg.dump(home / f'{name}.py')
    return {name: f'random:{home}/{name}.py' for name in backbones}
