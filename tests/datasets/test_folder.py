import shutil

import cv2
import numpy as np
import pytest
from helpers import picture, save
from PIL import Image, ImageOps

from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.datasets.decode import read_image


def folder_of(root, *names):
    for name in names:
        save(root / name, picture(0))
    return ImageFolder(root)


def test_classes_are_the_sorted_top_folders(tmp_path):
    images = folder_of(tmp_path, 'b/deep/1.png', 'a b/ü.JPG', 'a/2.png', 'a/1.png')
    assert images.classes == ['a', 'a b', 'b']
    for index, label in enumerate(images.labels):
        assert images.path(index).startswith(f'{tmp_path}/{images.classes[label]}/')
    paths = [images.path(index) for index in range(4)]
    assert paths == sorted(paths)


@pytest.mark.parametrize(
    'names', [['1.png'], ['a/1.png'], ['a/1.png', 'b/1.png', '1.png']]
)
def test_other_trees_have_no_labels(tmp_path, names):
    images = folder_of(tmp_path, *names)
    assert (images.classes, images.labels.tolist()) == ([], [-1] * len(names))


def test_hidden_and_stray_files_and_link_loops_are_passed_over(tmp_path):
    (tmp_path / 'notes.txt').write_text('hello')
    (tmp_path / 'loop').symlink_to(tmp_path)
    assert len(folder_of(tmp_path, '1.png', '._1.png', '.cache/2.png')) == 1


def test_the_fingerprint_follows_the_names_not_the_mount_point(images, tmp_path):
    moved = shutil.copytree(images, tmp_path / 'moved')
    assert ImageFolder(moved).fingerprint() == ImageFolder(images).fingerprint()
    (moved / 'red/0.png').rename(moved / 'red/x.png')
    assert ImageFolder(moved).fingerprint() != ImageFolder(images).fingerprint()


def test_pixels_are_rgb_and_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(picture(0)).save(tmp_path / 'turned.jpg', exif=exif)
    theirs = ImageOps.exif_transpose(Image.open(tmp_path / 'turned.jpg'))
    assert (
        np.abs(read_image(tmp_path / 'turned.jpg') - np.asarray(theirs, int)).max() <= 2
    )


def test_short_side_only_shrinks(images):
    assert ImageFolder(images, short_side=24).read(0).shape == (24, 32, 3)
    assert ImageFolder(images, short_side=99).read(0).shape == (48, 64, 3)


@pytest.mark.parametrize('suffix', ['.jpg', '.png'])
@pytest.mark.parametrize('share', [0, 0.7])
def test_a_cut_file_is_named(tmp_path, suffix, share):
    path = save(tmp_path / f'cut{suffix}', picture(0))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f'cut{suffix} is empty, cut short'):
        read_image(path)


def test_sixteen_bits_are_refused_not_blackened(tmp_path):
    cv2.imwrite(str(tmp_path / 'deep.png'), np.full((4, 4), 4095, np.uint16))
    with pytest.raises(UserError, match='uint16'):
        read_image(tmp_path / 'deep.png')


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(UserError, match='no images'):
        ImageFolder(tmp_path)
