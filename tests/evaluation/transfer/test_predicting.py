"""From `transfer` to predictions, ONNX files and a report."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import log_of, on_ranks, scrambled
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from quick_transfer import transfer
from sklearn.metrics import jaccard_score
from torchvision.models.detection.image_list import ImageList

import selfsup
from selfsup import UserError
from selfsup.evaluation.transfer import splits
from selfsup.evaluation.transfer.models.base import padded
from selfsup.metrics.tally import NOTHING, Tally
from selfsup.metrics.voc import Boxes
from selfsup.registry import MODELS


@pytest.fixture
def few_suffice(monkeypatch):
    monkeypatch.setattr(splits, '_MIN_TO_HOLD_OUT', 2)


def test_detections_reproduce_the_scores_in_pycocotools(
    layout, small, tmp_path, few_suffice
):
    data, run = layout('coco'), tmp_path / 'run'
    options = {'data.holdout': 0.25, 'test_view.scale': 1.5, 'model.channels': 16}
    result = transfer('small_instances', small['resnet'], data, run, 40, options)
    assert result['data']['images'] + result['validation']['images'] == 12
    found = COCO(
        selfsup.predict(run, data / 'val2017', tmp_path / 'p.json', threshold=0)
    )
    truth = COCO(data / 'annotations/instances_val2017.json')
    ids = {x['name']: x['id'] for x in truth.cats.values()}
    detections = [
        dict(
            x,
            image_id=100
            + int(found.imgs[x['image_id']]['file_name'].split('/')[-1][:-4]),
            category_id=ids[found.cats[x['category_id']]['name']],
        )
        for x in found.anns.values()
    ]
    truth.dataset['info'] = {}
    for kind, key in (('bbox', 'AP'), ('segm', 'mask_AP')):
        evaluation = COCOeval(truth, truth.loadRes(detections), kind)
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
        assert (
            result[key] == pytest.approx(100 * evaluation.stats[0]) and result[key] > 0
        )
    best = next(
        x
        for x in result['validation']['curve']
        if x['step'] == result['validation']['best_step']
    )
    threshold = result['at_threshold']['threshold']
    assert threshold == best['threshold'] == selfsup.load(run).threshold
    table = selfsup.predict(
        run, data / 'val2017', tmp_path / 'p.csv', overlays=tmp_path / 'drawn'
    )
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert (
        len({x['path'] for x in rows}) == 7 == len(list(tmp_path.glob('drawn/*.jpg')))
    )
    assert sum(x['label'] != '' for x in rows) == sum(
        x['score'] >= threshold for x in detections
    )


def test_class_maps_reproduce_the_score_on_two_ranks(layout, small, tmp_path):
    data, run = layout('maps'), tmp_path / 'run'
    result = transfer(
        'small_segmentation', small['vit'], data, run, 6, {'test_view.scale': 0.7}
    )
    on_ranks(
        2,
        tmp_path,
        lambda: selfsup.predict(
            run, data / 'images/val', tmp_path / 'out', overlays=tmp_path / 'drawn'
        ),
    )
    truth, ours = (
        np.concatenate([np.ravel(Image.open(x)) for x in sorted(folder.glob('*.png'))])
        for folder in (data / 'annotations/val', tmp_path / 'out')
    )
    expected = 100 * jaccard_score(
        truth[truth != 255], ours[truth != 255], average=None
    )
    np.testing.assert_allclose([x['IoU'] for x in result['by_class']], expected)
    assert (tmp_path / 'out/classes.txt').read_text().split() == result['classes']
    alone = selfsup.load(run).predict(data / 'images/val/12.png')['map']
    assert (alone == np.array(Image.open(tmp_path / 'out/12.png'))).all()
    with pytest.raises(UserError, match='a new folder'):
        selfsup.predict(run, data, tmp_path / 'p.csv')


def test_depth_is_written_in_millimetres(layout, small, tmp_path):
    data, run = layout('depth'), tmp_path / 'run'
    transfer('small_depth', small['resnet'], data, run, 6)
    (found,) = selfsup.predict(run, data / 'images/val/13.png')
    written = Image.open(
        selfsup.predict(run, data / 'images/val', tmp_path / 'out') / '13.png'
    )
    assert written.size == Image.open(data / 'images/val/13.png').size
    np.testing.assert_allclose(written, 1000 * found['map'].clip(0), atol=0.51)


@pytest.mark.parametrize('kind', ['PyramidDetector', 'C4Detector'])
def test_inference_gives_torchvisions_detections(kind):
    backbone = dict(type='ResNet', depth=10, width=1 / 4)
    limits = dict(
        rpn_pre_nms_top_n_test=60, rpn_post_nms_top_n_test=90, box_detections_per_img=30
    )
    options = dict(channels=8, hidden=16) if kind == 'PyramidDetector' else {}
    model = MODELS.build(
        dict(
            type=kind,
            backbone=backbone,
            num_classes=3,
            masks=True,
            rcnn=limits,
            **options,
        )
    )
    image, size = torch.randn(1, 3, 90, 130).double(), (90, 130)
    with torch.no_grad():
        scrambled(model.double())
        ours, maps = (
            model.predict(image, size),
            model._maps(whole := padded(image, model.multiple)),
        )
        proposals = model.rpn(ImageList(whole, [size]), maps)[0]
        ((theirs,), _) = model.roi_heads(maps, proposals, [size])
    theirs.update(labels=theirs['labels'] - 1, mask_patches=theirs.pop('masks'))
    assert len(theirs['boxes']) > 10
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_confusions_and_the_threshold_of_a_detector():
    boxes = np.array([[20.0 * n, 0, 20 * n + 10, 10] for n in range(4)])
    truth = Boxes(boxes[:3], np.array([0, 1, 1]), np.zeros(3, bool))
    found = Boxes(
        boxes[[0, 0, 1, 3, 2]],
        np.array([0, 0, 0, 1, 1]),
        np.array([0.9, 0.3, 0.35, 0.1, 0.61]),
    )
    tally = Tally(2)
    assert tally.add_boxes(found, truth, 0.2) == {
        (0, 0): 1,
        (1, 1): 1,
        (1, 0): 1,
        (NOTHING, 0): 1,
    }
    assert Tally(2).add_boxes(found, truth, 0.7) == {(0, 0): 1, (1, NOTHING): 2}
    assert 0.35 < tally.best_threshold() <= 0.61
    assert tally.at_threshold(0.61).tolist() == [[1, 1], [1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ('config', 'kind', 'backbone'),
    [
        ('small_detection', 'xml', 'resnet'),
        ('small_instances', 'coco', 'vit'),
        ('voc_c4', 'xml', 'resnet'),
        ('small_segmentation', 'maps', 'vit'),
        ('voc_fcn', 'maps', 'resnet'),
        ('small_depth', 'depth', 'resnet'),
    ],
)
def test_onnx_gives_the_same_answers(config, kind, backbone, layout, small, tmp_path):
    data = layout(kind)
    transfer(config, small[backbone], data, tmp_path / 'run', 4)
    assert (
        len(selfsup.convert(tmp_path / 'run', 'onnx', tmp_path / 'a.onnx')['errors'])
        == 2
    )
    session, model = (
        onnxruntime.InferenceSession(tmp_path / 'a.onnx'),
        selfsup.load(tmp_path / 'run'),
    )
    stated = json.loads(session.get_modelmeta().custom_metadata_map['preprocess'])
    for number in (13, 14):
        image = np.array(
            Image.open(
                data / ('val2017' if kind == 'coco' else 'images/val') / f'{number}.png'
            )
        )
        feed = dict(
            images=np.float32((image / 255 - stated['mean']) / stated['std']).transpose(
                2, 0, 1
            )[None]
        )
        if model.threshold is None:
            (theirs,), ours = session.run(None, feed), model.predict(image)['map']
            theirs = theirs[0].argmax(0) if model.classes else theirs[0]
            assert np.isclose(theirs, ours, atol=1e-3).mean() > 0.999
            continue
        model.threshold = 0.06
        ours = model.predict(image)
        boxes, labels, scores, *_ = session.run(
            None, dict(feed, threshold=np.float32([0.06]))
        )
        assert len(ours['labels']) and sorted(labels) == sorted(ours['labels'])
        np.testing.assert_allclose(scores, ours['scores'], atol=1e-4)
        np.testing.assert_allclose(
            np.sort(boxes, 0), np.sort(ours['boxes'], 0), atol=0.05
        )
        assert not len(session.run(None, dict(feed, threshold=np.float32([1])))[0])


@pytest.mark.slow
def test_a_report_trains_a_baseline_and_finds_no_gain_where_there_is_none(
    layout, small, tmp_path, capsys
):
    """The null experiment: the "pretrained" weights are the baseline's own."""
    data, run = layout('maps'), tmp_path / 'run'
    encoder = selfsup.load(small['vit'])
    encoder.branch = 'online'
    result = transfer('small_segmentation', encoder, data, run, 4)
    page = selfsup.report(run).read_text()
    assert 'There is no clear difference' in page and '(+0.0 ± 0.0 points)' in page
    transfer('small_segmentation', encoder, data, tmp_path / 'long', 60)
    transfer('small_segmentation', encoder, data, tmp_path / 'short', 1)
    page = selfsup.report([tmp_path / 'long', tmp_path / 'short']).read_text()
    assert 'is better' in page and 'differs in more than its weights: train_cfg' in page
    result['settings']['pipeline'] = [dict(type='os.system')]
    (run / 'result.json').write_text(json.dumps(result))
    with pytest.raises(UserError, match='does not import'):
        selfsup.report(run)


def test_a_finished_run_trains_longer(layout, small, tmp_path):
    data = layout('maps')
    for steps in (3, 5):
        transfer(
            'small_segmentation',
            small['vit'],
            data,
            tmp_path / 'run',
            steps,
            resume=True,
        )
    assert 'Resumed at step 3 of 5' in log_of(tmp_path / 'run')
    with pytest.raises(UserError, match='max_epochs'):
        transfer(
            'small_segmentation', small['vit'], data, tmp_path / 'run', 4, resume=True
        )
