"""`selfsup eval`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfsup.apis.features import EXTRACTION_OPTIONS, FeatureExtractor
from selfsup.apis.load import load
from selfsup.datasets import ImageFolder
from selfsup.errors import UserError, check_choice, construct
from selfsup.evaluation.knn import KNN
from selfsup.files import atomic_path, prepare_output

PROTOCOLS = {'knn': KNN}


def evaluate(
    protocol: str,
    weights: str | Path,
    *,
    data: str | Path,
    val_data: str | Path,
    out: str | Path | None = None,
    branch: str | None = None,
    precision: str = 'auto',
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Score an encoder, and return `top1` and `top5` in percent with their settings.

    Args:
        data: Class-per-folder images to learn from.
        val_data: Those to score. If it is `data` itself, each image is left out of
            its own neighbours.
        out: A JSON file that gets the result.
        cfg_options: The protocol's settings, and those of `embed`.
    """
    check_choice('protocol', protocol, PROTOCOLS)
    if out is not None and Path(out).suffix != '.json':
        raise UserError(f'--out must end with .json, unlike {out}.')
    options = dict(cfg_options or {})
    own = [field.name for field in fields(PROTOCOLS[protocol])]
    for key in options:
        check_choice('option', key, [*own, *EXTRACTION_OPTIONS])
    chosen = {key: options.pop(key) for key in own if key in options}
    scorer = construct(PROTOCOLS[protocol], chosen, protocol)

    bank, queries = labelled_folder(data), labelled_folder(val_data)
    leave_one_out = bank.root.samefile(queries.root)
    query_labels = match_labels(queries, bank)
    encoder = load(weights, branch=branch, seed=seed, imports=imports)
    extract = FeatureExtractor(encoder, precision, options)
    target = None if out is None else prepare_output(out)
    sets = [extract(bank), torch.from_numpy(bank.labels)]
    if not leave_one_out:
        sets += [extract(queries), query_labels]
    scores = scorer.score(*(tensor.to(extract.device) for tensor in sets))

    result = dict(
        protocol=protocol,
        **scores,
        settings=dict(asdict(scorer), leave_one_out=leave_one_out),
        **extract.settings(),
        data=dict(path=str(data), images=len(bank), classes=len(bank.classes)),
        val_data=dict(path=str(val_data), images=len(queries)),
    )
    print(
        f'{protocol}: top1 {scores["top1"]:.2f}  top5 {scores["top5"]:.2f}  '
        f'({len(queries):,} images{", leave-one-out" if leave_one_out else ""}; '
        f'{encoder.branch} weights of {encoder.source})'
    )
    if target:
        with atomic_path(target) as partial:
            partial.write_text(json.dumps(result, indent=2) + '\n')
    return result


def labelled_folder(path: str | Path) -> ImageFolder:
    images = ImageFolder(path)
    if not images.classes:
        raise UserError(
            f'{path} has no labels. Put every image in the folder of its class, as in '
            f'{Path(path, "cat", "1.jpg")}, with two classes or more.'
        )
    return images


def match_labels(queries: ImageFolder, bank: ImageFolder) -> Tensor:
    """Return the queries' labels in the bank's numbering, matched by class name."""
    numbers = {name: number for number, name in enumerate(bank.classes)}
    if missing := [name for name in queries.classes if name not in numbers]:
        raise UserError(
            f'{bank.root} has no images of {len(missing)} class(es) in '
            f'{queries.root}: {", ".join(missing[:5])}. Name the folders alike in both.'
        )
    renumbered = torch.tensor([numbers[name] for name in queries.classes])
    return renumbered[torch.from_numpy(queries.labels)]
