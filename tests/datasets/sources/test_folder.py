import os
import shutil

import pytest
from helpers import picture, save

from selfsup import UserError
from selfsup.datasets import ImageFolder
from selfsup.datasets.labels import check_labelled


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


@pytest.mark.parametrize(
    'names', ['train val', 'Testing Training extra', 'train2017 val2017']
)
def test_splits_are_not_taken_for_classes(tmp_path, names):
    images = folder_of(tmp_path, *(f'{name}/cat/1.png' for name in names.split()))
    with pytest.raises(UserError, match='are splits, not classes'):
        check_labelled(images, tmp_path)
    vehicles = folder_of(tmp_path / 'vehicles', 'bus/1.png', 'train/1.png')
    assert vehicles.classes == ['bus', 'train']


def test_hidden_and_stray_files_and_link_loops_are_passed_over(tmp_path):
    (tmp_path / 'notes.txt').write_text('hello')
    (tmp_path / 'loop').symlink_to(tmp_path)
    assert len(folder_of(tmp_path, '1.png', '._1.png', '.cache/2.png')) == 1


def test_the_fingerprint_follows_the_names_not_the_mount_point(images, tmp_path):
    moved = shutil.copytree(images, tmp_path / 'moved')
    assert ImageFolder(moved).fingerprint() == ImageFolder(images).fingerprint()
    (moved / 'red/0.png').rename(moved / 'red/x.png')
    assert ImageFolder(moved).fingerprint() != ImageFolder(images).fingerprint()


def test_each_folder_is_listed_once_however_it_is_linked(tmp_path):
    root = tmp_path / 'train'
    for name in ('train/a/1.png', 'train/b/1.png', 'val/1.png', 'far/1.png'):
        save(tmp_path / name, picture(0))
    links = {'a/b': 'train/b', 'b/a': 'train/a', 'a/up': '.', 'c': 'far', 'd': 'far'}
    links |= {'self': 'train/self', 'b/gone.png': 'nothing'}
    for name, target in links.items():
        (root / name).symlink_to(tmp_path / target)
    os.mkfifo(root / 'a/pipe.png')
    names = ImageFolder(root).names
    expected = ['a/1.png', 'b/1.png', 'b/gone.png', 'c/1.png']
    assert [names[index] for index in range(len(names))] == expected


def test_contents_count_more_than_names(tmp_path):
    for name in ('a.jpg', 'b', 'c.jpg_large', os.fsdecode(b'\xff.PNG'), '写真 1.tif'):
        save(tmp_path / 'made.png', picture(0)).rename(tmp_path / name)
    for name in ('Thumbs.db', 'README', 'camera.CR2'):
        (tmp_path / name).write_text('no picture')
    images = ImageFolder(tmp_path)
    assert len(images) == 5 and all(
        (images.read(i) == picture(0)).all() for i in range(5)
    )
    assert images.skipped_files == {'.db': 1, 'suffixless': 1, '.cr2': 1}


def test_short_side_only_shrinks(images):
    assert ImageFolder(images, short_side=24).read(0).shape == (24, 32, 3)
    assert ImageFolder(images, short_side=99).read(0).shape == (48, 64, 3)


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(UserError, match='no images'):
        ImageFolder(tmp_path)


def test_a_run_inside_its_data_is_no_part_of_it(images, trained, tmp_path):
    root = shutil.copytree(images, tmp_path / 'copy')
    for name in ('work_dirs/a', 'my_run'):
        shutil.copytree(trained, root / name)
    assert ImageFolder(root).fingerprint() == ImageFolder(images).fingerprint()
    assert not ImageFolder(root).empty_classes
