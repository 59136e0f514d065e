"""Each metric against its reference, on predictions that are partly wrong."""

import json

import numpy as np
import pytest
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import jaccard_score

from selfsup.evaluation.transfer.data.base import DataOptions
from selfsup.evaluation.transfer.data.opening import open_splits
from selfsup.metrics.classification import score as score_labels
from selfsup.metrics.voc import Boxes, voc_scores

WHOLE = (slice(None), slice(None))


def guesses(images):
    """Give three shifted copies of each object, some with the wrong class."""
    rng, found = np.random.default_rng(0), []
    for index in range(len(images)):
        truth = images.target(index, images.read(index).shape[:2])
        guess = {key: value[:].repeat(3, 0) for key, value in truth.items()}
        count = len(guess['labels'])
        guess['boxes'] = (guess['boxes'] + rng.normal(0, 3, (count, 4))).round(1)
        guess['labels'] ^= rng.random(count) < 0.2
        guess['scores'] = rng.permutation(50)[:count] / 50 + index / 1000
        if 'masks' in guess:
            guess['masks'] = [np.roll(m, rng.integers(7), 1) for m in guess['masks']]
        found.append(guess)
    return found


def scored(images, found):
    return images.score(
        {i: images.record(i, each, WHOLE) for i, each in enumerate(found)}
    )


def test_coco_scores_are_those_of_pycocotools_on_the_file(layout):
    root = layout('coco')
    file = root / 'annotations/instances_val2017.json'
    images = open_splits('instances', root, None, DataOptions())[1]
    found = guesses(images)
    listed = json.loads(file.read_text())
    listed['annotations'][0]['iscrowd'] = 1
    file.write_text(json.dumps(dict(listed, info={})))
    ours, truth = (
        scored(open_splits('instances', root, None, DataOptions())[1], found),
        COCO(file),
    )
    for kind, prefix in dict(bbox='', segm='mask_').items():
        results = []
        for number, guess in enumerate(found, 112):
            for (x0, y0, x1, y1), label, mask, score in zip(
                *guess.values(), strict=True
            ):
                shape = (
                    dict(segmentation=rle.encode(np.asfortranarray(mask)))
                    if prefix
                    else dict(bbox=[x0, y0, x1 - x0, y1 - y0])
                )
                results.append(
                    dict(shape, image_id=number, category_id=3 + 4 * label, score=score)
                )
        theirs = COCOeval(truth, truth.loadRes(results), kind)
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
        names = ['AP', 'AP50', 'AP75', 'AP_small', 'AP_medium']
        assert [ours[prefix + name] for name in names] == pytest.approx(
            100 * theirs.stats[:5]
        )
        assert 5 < ours[prefix + 'AP'] < 60 and ours[prefix + 'AP_large'] is None


@pytest.fixture
def voc_case(layout):
    root = layout('voc')
    found = guesses(open_splits('boxes', root, None, DataOptions())[1])
    for file in (root / 'Annotations').iterdir():
        text = file.read_text().replace(
            '<name>', '<pose/><truncated>0</truncated><difficult>0</difficult><name>'
        )
        file.write_text(text.replace('<difficult>0', '<difficult>1', file.stem == '13'))

    def score(eleven_points):
        options = DataOptions(eleven_points=eleven_points)
        return scored(open_splits('boxes', root, None, options)[1], found)

    return root, found, score


def test_voc_scores_are_those_of_detectron2s_evaluator(voc_case):
    # `test_voc_scores_against_detectron2_itself` computes these with it.
    scores = voc_case[2](eleven_points=False)
    ours = [scores[key] for key in ('AP50', 'AP75', 'AP')]
    assert ours == pytest.approx([75.5, 20.719, 30.6758], abs=1e-3)


@pytest.mark.parametrize('hits', ['1110000001111111', '0110100111011101'])
def test_boxes_and_classes_have_one_11_point_ap(hits):
    hits = np.array([*map(int, hits)])
    found = hits.cumsum()
    precision = found / np.arange(1, len(hits) + 1)
    expected = np.mean(
        [precision[found >= n].max() for n in range(11)]
    )  # of 10 objects
    confidences = np.linspace(1, 0, len(hits))
    columns = (torch.tensor(each)[:, None] for each in (confidences, hits))
    assert score_labels(*columns)['mAP_11_points'] == pytest.approx(100 * expected)
    boxes = np.array([[10.0 * n, 0, 10 * n + 9, 9] for n in range(len(hits))])
    truth = Boxes(boxes[hits > 0], np.zeros(10, int), np.zeros(10, bool))
    scores = voc_scores([Boxes(boxes, 0 * hits, confidences)], [truth], ['a'], True)
    assert scores['AP50'] == pytest.approx(100 * expected)


REFERENCE = """
import json, sys
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
root = sys.argv[1]
names = ('/{}.txt', '/Annotations/{}.xml', '/ImageSets/Main/val.txt')
files = [root + name for name in names]
print(json.dumps([
    [100 * voc_eval(*files, name, iou / 100)[2] for name in ('box', 'disc')]
    for iou in range(50, 100, 5)
]))
"""


@pytest.mark.downstream
def test_voc_scores_against_detectron2_itself(voc_case, environment):
    root, found, score = voc_case
    for label, name in enumerate(['box', 'disc']):
        lines = [
            f'{number} {confidence} {x0 + 1} {y0 + 1} {x1} {y1}\n'
            for number, guess in enumerate(found, 12)
            for (x0, y0, x1, y1), own, confidence in zip(*guess.values(), strict=True)
            if own == label
        ]
        (root / f'{name}.txt').write_text(''.join(lines))
    table = np.array(json.loads(environment('detectron2')('-c', REFERENCE, root)))
    theirs, ours = (
        [table[0].mean(), table[5].mean(), table.mean()],
        score(eleven_points=False),
    )
    print(theirs)
    assert [ours[key] for key in ('AP50', 'AP75', 'AP')] == pytest.approx(theirs)


def test_miou_is_scikit_learns_over_all_counted_pixels(layout):
    images = open_splits('classes', layout('maps'), None, DataOptions(classes=5))[1]
    truths = [images.target(index, ())['map'] for index in range(len(images))]
    found = [dict(map=np.roll(truth, 9, 1) % 4) for truth in truths]  # Void becomes 3.
    true, guessed = (
        np.concatenate([m.ravel() for m in maps])
        for maps in (truths, [f['map'] for f in found])
    )
    true, guessed = true[true >= 0], guessed[true >= 0]
    ours = scored(images, found)
    assert ours['mIoU'] == pytest.approx(
        100 * jaccard_score(true, guessed, average='macro')
    )
    assert ours['pixel_accuracy'] == pytest.approx(100 * np.mean(true == guessed))


def test_depth_scores_follow_their_formulas(layout):
    images = open_splits(
        'depth', layout('depth'), None, DataOptions(metres_per_unit=1e-3)
    )[1]
    truths = [images.target(index, ())['map'] for index in range(len(images))]
    rng = np.random.default_rng(0)
    found = [dict(map=rng.uniform(0.5, 4, truth.shape)) for truth in truths]
    d = np.concatenate([truth[:, :-2].ravel() for truth in truths])
    e = np.concatenate([each['map'][:, :-2].ravel() for each in found])
    shares = {
        f'delta{n}': 100 * np.mean(abs(np.log(d / e)) < n * np.log(1.25))
        for n in (1, 2, 3)
    }
    errors = dict(rms=np.sqrt(np.mean((d - e) ** 2)), rel=np.mean(abs(d - e) / d))
    assert scored(images, found) == pytest.approx(shares | errors)
