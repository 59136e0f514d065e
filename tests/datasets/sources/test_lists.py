import numpy as np
import pytest
from helpers import picture, save
from hypothesis import given
from hypothesis import strategies as st

from selfsup import UserError
from selfsup.datasets import ImageList
from selfsup.datasets.labels import check_labelled
from selfsup.datasets.sources import names
from selfsup.datasets.sources.build import open_dataset

ROWS = [('a/1.jpg', '10'), ('a/my cat 2.JPG', '9'), ('b c/ü,;3.png', '10')]


@pytest.fixture
def home(tmp_path):
    for name, _ in ROWS:
        save(tmp_path / 'train' / name, picture(0))
    return tmp_path / 'train'


def opened(path, text, encoding='utf-8'):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return open_dataset(path)


def assert_whole(images, home):
    assert [images.path(i) for i in range(len(images))] == [
        str(home / n) for n, _ in ROWS
    ]
    assert (images.classes, images.labels.tolist()) == (['9', '10'], [1, 0, 1])


@pytest.mark.parametrize(
    ('above', 'row'),
    [
        ('', '{0} {1}'),
        ('path label\n', '  {0}   {1} '),
        ('', '"{0}" {1}'),
        ('', '{0}\t{1}'),
        ('', '"./{0}",{1}.0'),
        ('', '{1}, "{0}"'),
        ('file,species\n', '"{0}","{1}",,'),
        ('sep=;\nMy images;;\n;;\nPath;Width;Label\n', '"{0}";64;{1}\n;;'),
        (',path,kind\n', '7,"{0}",{1}'),
    ],
)
@pytest.mark.parametrize('windows', [False, True])
def test_lists_as_people_save_them_are_read_alike(above, row, windows, home):
    text = above + '\n'.join(row.format(*each) for each in ROWS)
    if windows:
        text = '\ufeff' + text.replace('/', '\\').replace('\n', '\r\n') + '\r\n\r\n'
    assert_whole(opened(home / 'list.csv', text), home)


def test_paths_may_be_absolute_or_start_where_mmpretrain_has_them(home, tmp_path):
    text = ''.join(f'{name} {label}\n' for name, label in ROWS)
    assert_whole(opened(tmp_path / 'meta/train.txt', text), home)
    absolute = ''.join(f'{home}/{line}\n' for line in text.splitlines())
    first = opened(tmp_path / 'meta/any.txt', absolute)
    assert_whole(first, home)
    with pytest.raises(
        UserError, match=r'lists a/1\.jpg, which is not in .*data_prefix'
    ):
        opened(tmp_path / 'meta/other.txt', text)
    assert_whole(ImageList(tmp_path / 'meta/other.txt', data_prefix=home), home)
    moved = home.rename(tmp_path / 'moved')
    again = opened(tmp_path / 'meta/any.txt', absolute.replace(str(home), str(moved)))
    assert again.fingerprint() == first.fingerprint()


@pytest.mark.parametrize(
    ('text', 'reason'),
    [
        ('a/1.jpg\nb c/ü,;3.png\n', 'or list it with its class'),
        ('a/1.jpg 1\na/2.jpg\na/3.jpg 2', r"gives a/2\.jpg the label ''"),
        ('a/1.jpg 1\na/2.jpg 2 5\n', r"gives a/2\.jpg the label '2 5'"),
        ('a/1.jpg 0 train\na/2.jpg 1 val', '0 train, 1 val are splits'),
        ('a/1.jpg,cat\na/2.jpg,NA', "the label 'NA'"),
        ('mask,image\na/1.jpg,a/my cat 2.JPG', r"gives a/my cat 2\.JPG the label 'a/1"),
        ('path,x,y\na/1.jpg,1,2\na/2.jpg,3,4\n', '"label"'),
    ],
)
def test_doubtful_labels_are_no_labels(text, reason, home):
    images = opened(home / 'list.txt', text)
    assert images.read(0).shape == (48, 64, 3) and set(images.labels) == {-1}
    with pytest.raises(UserError, match=reason):
        check_labelled(images, 'it')


@pytest.mark.parametrize(
    ('text', 'encoding', 'message'),
    [
        ('a/1.jpg,1\n\nTotal,1\n', 'utf-8', r"Line 3 of .* 'Total,1'"),
        ('a/1.jpg,1\n"a/2.jpg,1\na/3.jpg', 'utf-8', 'quote in line 2 is not'),
        ('a/1.jpg,"cat\na/2.jpg,dog\n', 'utf-8', 'quote in line 1 is not'),
        ('a/1.jpg,ü\n', 'cp1252', 'CSV UTF-8'),
        ('a/1.jpg\t1\n', 'utf-16', 'CSV UTF-8'),
        ('', 'utf-8', 'list.csv .*no image'),
    ],
)
def test_faulty_lists_are_named(text, encoding, message, home):
    with pytest.raises(UserError, match=message):
        opened(home / 'list.csv', text, encoding)


@given(st.lists(st.text('ab/ü\udcff', min_size=1), max_size=12))
def test_names_come_back_as_they_went_in(given):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(names, '_BLOCK', 3)
        stored = names.Names(given)
        assert [stored[i] for i in np.arange(len(stored))] == given


def test_a_first_file_without_a_suffix_is_no_title(home):
    save(home / 'first.png', picture(0)).rename(home / 'first')
    for text in ('first 0\na/1.jpg 1', 'path,label,site\nfirst,0,x\na/1.jpg,1,x'):
        assert opened(home / 'list.txt', text).labels.tolist() == [0, 1]
