import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfsup import UserError
from selfsup.datasets.labels import match_classes
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.splits import SplitFiles, draw, draw_labelled, hold_out

SIZES = st.lists(st.integers(1, 40), min_size=2, max_size=6)


def listing(sizes, classes=None):
    classes = classes or [f'n{number}' for number in range(len(sizes))]
    labels = np.repeat(range(len(sizes)), sizes)
    names = [f'{classes[c]}/{classes[c]}_{i}.JPEG' for i, c in enumerate(labels)]
    images = ImageFiles(Path('data'), names)
    images.classes, images.labels = classes, labels
    return images


def counts(images, indices):
    assert len(set(indices)) == len(indices)
    return np.bincount(images.labels[indices], minlength=len(images.classes))


@given(SIZES, st.floats(0, 1), st.integers(0, 99))
def test_a_draw_has_every_class_and_a_holdout_leaves_every_class(sizes, share, seed):
    images = listing(sizes)
    count = max(len(sizes), round(share * len(images)))
    drawn = counts(images, draw(images, count, seed))
    assert drawn.sum() == count and drawn.min() >= 1
    assert (drawn <= np.ceil(np.array(sizes) * count / len(images))).all()
    held = counts(images, hold_out(images, count, seed))
    assert held.sum() == min(count, len(images) - len(sizes))
    assert (held < sizes).all()


def test_shots_and_shares_are_exact_and_follow_the_seed():
    images = listing([300, 500, 481])
    assert counts(images, draw_labelled(images, 5)).tolist() == [5, 5, 5]
    assert counts(images, draw_labelled(images, '10%')).tolist() == [30, 50, 48]
    draws = [draw_labelled(images, 2, seed).tolist() for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ('amount', 'message'),
    [
        (4, "Class 'n1' has 3 training image.*too few for 4"),
        ('1%', '1% of 103 training images is 1, too few for 2 classes'),
        (0.1, 'neither'),
        (0, 'neither'),
        ('120%', 'neither'),
    ],
)
def test_impossible_amounts_are_named(amount, message):
    with pytest.raises(UserError, match=message):
        draw_labelled(listing([100, 3]), amount)


@pytest.mark.parametrize(
    'text',
    [
        'n0_1.JPEG\nn1_4.JPEG',
        '\ufeffn1_4.JPEG \r\n\r\nn0_1.JPEG\r\nn0_1.JPEG\r\n',
        '"n0\\n0_1.JPEG"\r./n1/n1_4.JPEG\r',
    ],
)
def test_a_split_file_reads_alike_however_it_was_saved(text, tmp_path):
    (tmp_path / 'split.txt').write_bytes(text.encode())
    assert SplitFiles(listing([3, 3])).read(tmp_path / 'split.txt').tolist() == [1, 4]


@pytest.mark.parametrize(
    ('contents', 'message'),
    [
        (b'n0_1.JPEG\nn1_9.JPEG', r"Line 2 .* 'n1_9.JPEG'"),
        (b'n0_1.JPEG', "no image of 1 class.*'n1'"),
        ('n0_1.JPEG'.encode('utf-16'), 'not UTF-8'),
    ],
)
def test_a_faulty_split_file_is_named(contents, message, tmp_path):
    (tmp_path / 'split.txt').write_bytes(contents)
    with pytest.raises(UserError, match=message):
        SplitFiles(listing([3, 3])).read(tmp_path / 'split.txt')


def test_class_names_match_whichever_way_an_accent_is_spelled():
    train = listing([1, 1, 1], ['ant', 'bee', 'émeu'])
    scored = listing([1, 2], [unicodedata.normalize('NFD', 'émeu'), 'ant'])
    assert match_classes(scored, train, 'train').labels.tolist() == [2, 0, 0]
