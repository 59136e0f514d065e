"""Check that selfsup's scores for timm weights match those of timm and scikit-learn.

python tools/benchmarks/agreement.py --data TRAIN --val-data VAL
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

import selfsup

Labelled = tuple[np.ndarray, np.ndarray]


@torch.no_grad()
def timm_features(name: str, paths: np.ndarray) -> np.ndarray:
    """Return the (N, D) features of the images at `paths`, using only timm."""
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    view = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = (view(Image.open(path).convert('RGB'))[None] for path in paths)
    return torch.cat([model(image) for image in images]).numpy()


def top1(classifier: object, train: Labelled, test: Labelled) -> float:
    """Fit `classifier` on `train`, and return its accuracy on `test` in percent."""
    return 100 * classifier.fit(*train).score(*test)


def regression(l2: float, intercept: bool) -> LogisticRegression:
    """Return a logistic regression with the L2 penalty `l2` and a tight tolerance."""
    return LogisticRegression(
        alpha=l2, fit_intercept=intercept, tol=1e-10, max_iter=10**4
    )


def center_and_normalize(features: np.ndarray, labels: np.ndarray) -> Labelled:
    """Center and L2-normalise each row of the (N, D) `features`."""
    return normalize(features - features.mean(1, keepdims=True)), labels


def main() -> None:
    """Print both sets of kNN, logistic regression and low-shot scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--data', required=True)
    parser.add_argument('--val-data', required=True)
    parser.add_argument('--name', default='resnet50.a1_in1k', help="one of timm's CNNs")
    args = parser.parse_args()
    weights = f'timm:{args.name}'

    def ours(protocol: str, **options: object) -> dict:
        sets = dict(data=args.data, val_data=args.val_data)
        return selfsup.evaluate(
            protocol, weights, **sets, precision='fp32', cfg_options=options
        )

    def embed(folder: str) -> tuple[Labelled, np.ndarray]:
        features, paths, *_ = selfsup.embed(weights, folder, precision='fp32').values()
        theirs = normalize(timm_features(args.name, paths))
        cosines = (normalize(features) * theirs).sum(1)
        rows.append(
            f'cosine in {folder}: mean {cosines.mean():.5f}, min {cosines.min():.5f}'
        )
        labels = np.array([Path(path).parent.name for path in paths])
        return (features.astype(float), labels), paths

    def compare(what: str, result: float, expected: float) -> None:
        rows.append(f'{what:24} selfsup {result:6.2f}  scikit-learn {expected:6.2f}')

    rows: list[str] = []
    (train, paths), (test, _) = embed(args.data), embed(args.val_data)
    knn = KNeighborsClassifier(20, metric='cosine', weights=lambda d: np.exp(-d / 0.07))
    compare('knn', ours('knn')['top1'], top1(knn, train, test))
    result = ours('logistic')
    l2 = result['chosen']['l2']
    compare(
        f'logistic, l2={l2:.3g}',
        result['top1'],
        top1(regression(l2, True), train, test),
    )

    # Draw the splits here and pass them as files, so that both sides use the same.
    rng, splits = np.random.default_rng(0), {}
    members = [np.flatnonzero(train[1] == name) for name in np.unique(train[1])]
    with tempfile.TemporaryDirectory() as folder:
        for number, shots in enumerate([1, 1, 1, 2, 2, 2, 5, 5, 5]):
            chosen = np.concatenate(
                [rng.choice(m, shots, replace=False) for m in members]
            )
            splits.setdefault(str(shots), []).append(chosen)
            Path(folder, str(number)).write_text('\n'.join(paths[chosen]))
        levels = ours('lowshot', split_files=sorted(map(str, Path(folder).iterdir())))[
            'shots'
        ]
    x, y = center_and_normalize(*train)
    for shots, level in levels.items():
        pairs = zip(splits[shots], level['splits'], strict=True)
        scores = [
            top1(regression(s['l2'], False), (x[i], y[i]), center_and_normalize(*test))
            for i, s in pairs
        ]
        compare(f'lowshot, {shots} per class', level['top1'], float(np.mean(scores)))
    print('', *rows, sep='\n')


if __name__ == '__main__':
    main()
