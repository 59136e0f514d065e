import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

from selfsup import UserError
from selfsup.metrics import knn
from selfsup.metrics.rank import effective_rank


def clusters(count):
    labels = torch.arange(count) % 8
    return torch.eye(8, 12)[labels] + 0.7 * torch.randn(count, 12), labels


@pytest.mark.parametrize('leave_one_out', [False, True])
def test_scores_are_scikit_learns_whatever_the_tiles(monkeypatch, leave_one_out):
    monkeypatch.setattr(knn, 'QUERY_ROWS', 37)
    monkeypatch.setattr(knn, 'BANK_ROWS', 71)
    bank, queries = clusters(300), () if leave_one_out else clusters(200)
    theirs = KNeighborsClassifier(
        60, metric='cosine', weights=lambda distance: np.exp((1 - distance) / 0.07)
    ).fit(*bank)
    votes = theirs.predict_proba(queries[0] if queries else None)
    labels = (queries or bank)[1]
    expected = {
        f'top{k}': 100 * top_k_accuracy_score(labels, votes, k=k) for k in (1, 5)
    }
    scores = knn.KNN(k=60).score(*bank, *queries)
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_a_tiny_temperature_is_the_nearest_neighbour():
    sets = *clusters(100), *clusters(50)
    assert knn.KNN(20, 1e-6).score(*sets)['top1'] == knn.KNN(1).score(*sets)['top1']


def test_more_neighbours_than_images_are_refused():
    with pytest.raises(UserError, match='19 possible'):
        knn.KNN().score(*clusters(20))


def test_effective_rank_counts_the_directions_in_use():
    flat = (
        torch.randn(3000, 5).double()
        @ torch.linalg.qr(torch.randn(32, 5).double())[0].T
    )
    assert effective_rank(flat) == pytest.approx(5, abs=0.01)
    assert effective_rank(torch.ones(10, 8)) == 1
