import numpy as np
import pytest
import torch
from mmpretrain.evaluation import Accuracy
from sklearn.metrics import balanced_accuracy_score

from selfsup.metrics.classification import pick_best, predict, score
from selfsup.metrics.saliency import overlap, saliency


def test_single_label_scores_are_mmpretrains_and_scikit_learns():
    labels = torch.randint(3, (200,)) * torch.randint(4, (200,))  # 5 is never the class
    logits = torch.randn(200, 9) + 1.5 * torch.eye(9)[labels]
    top1, top5 = (
        float(x[0]) for x in Accuracy.calculate(logits, labels, (1, 5), [None])
    )
    with pytest.warns(UserWarning):
        balanced = 100 * balanced_accuracy_score(labels, logits.argmax(1))
    assert abs(balanced - top1) > 0.1
    expected = dict(top1=top1, top5=top5, mean_per_class=balanced)
    assert score(predict(logits), labels) == pytest.approx(expected)


def voc_2007_precision(confidence, truth):
    ranked = [t for _, t in sorted(zip(-confidence, truth, strict=True)) if t >= 0]
    found = np.cumsum(ranked)
    precision = found / np.arange(1, len(ranked) + 1)
    return np.mean([precision[10 * found >= n * found[-1]].max() for n in range(11)])


def test_map_is_vocs_eleven_points_without_the_difficult_cases():
    labels = torch.randint(-1, 2, (90, 4))
    logits = torch.randn(90, 4) + labels.abs()
    each = map(voc_2007_precision, logits.T.numpy(), labels.T.numpy())
    eleven_points = score(logits, labels)['mAP_11_points']
    assert eleven_points == pytest.approx(100 * np.mean(list(each)))


def test_a_tie_picks_the_middle():
    assert pick_best([1, 5, 5, 5, 2]) == 2
    assert pick_best([9, 5, 5]) == 0


def test_saliency_is_the_length_at_each_place():
    feature_map = torch.tensor([[[[3.0, 0.0, 0.0]], [[-4.0, 15.0, 0.0]]]])
    torch.testing.assert_close(saliency(feature_map), torch.tensor([[[0.25, 0.75, 0]]]))
    assert saliency(0 * feature_map).flatten().tolist() == pytest.approx([1 / 3] * 3)


def test_overlap_is_taken_on_the_coarser_grid():
    coarse = torch.tensor([[[0.25, 0.75]]])
    fine = torch.tensor([[[0.1, 0.2, 0.1, 0.0], [0.3, 0.0, 0.1, 0.2]]])
    assert float(overlap(coarse, fine)) == pytest.approx(0.25 + 0.4)
    assert float(overlap(fine, fine)) == pytest.approx(1)
