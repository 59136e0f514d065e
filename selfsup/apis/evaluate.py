"""`selfsup eval`."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import selfsup
from selfsup.apis.fitting import read_for
from selfsup.config import import_modules, overridden, read_benchmark
from selfsup.datasets import ImageSource
from selfsup.datasets.faults import Faults
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.plan import Randomness
from selfsup.errors import UserError, check_choice, construct
from selfsup.files import prepare_output, write_whole
from selfsup.ops.collectives import rank
from selfsup.ops.precision import resolve_precision
from selfsup.protocols import PROTOCOLS, Protocol, Task
from selfsup.protocols.sets import Layout
from selfsup.protocols.sifting import run_on_usable
from selfsup.protocols.training import Training


def evaluate(
    protocol: str,
    weights: str | Path,
    *,
    data: str | Path | None = None,
    val_data: str | Path | None = None,
    recipe: str | Path | None = None,
    dataset: str | Path | None = None,
    out: str | Path | None = None,
    compare: str | Path | None = None,
    work_dir: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    resume: bool = False,
    branch: str | None = None,
    precision: str = 'auto',
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Score an encoder, on all of torchrun's ranks if there are any.

    The result holds the scores in percent, and the settings, weights and data.

    Args:
        data: Labelled images to learn from, or the folder of `dataset`.
        val_data: Those to score.
        recipe: A file of the protocol's settings, or a shipped one's name.
        dataset: A file that describes a published data set, or a shipped one's name.
        out: A JSON file that gets the result.
        compare: For `saliency`, the other encoder's WEIGHTS.
        work_dir: For `linear` and `finetune`, where checkpoints and logs go.
        cfg_options: Changes to the recipe. The named arguments override these.
    """
    check_choice('protocol', protocol, PROTOCOLS)
    import_modules(imports)
    named = dict(epochs=epochs, batch_size=batch_size, compare=compare and str(compare))
    given = {key: value for key, value in named.items() if value is not None}
    # Through JSON now, so that a value that the result cannot hold costs no work.
    options = json.dumps({**(cfg_options or {}), **given}, default=os.fspath)
    chosen = _read_recipe(protocol, recipe, json.loads(options))
    if (work_dir or resume) and not isinstance(chosen, Training):
        raise UserError(
            f'{protocol} trains nothing, so it takes no --work-dir or --resume.'
        )
    described = read_benchmark('datasets', dataset, 'data set') if dataset else {}
    layout = construct(Layout, described, 'dataset')
    target = None if out is None else prepare_output(out, '.json')

    with distributed_context() as device:
        sets = layout.open(chosen, data, val_data)
        task = Task(
            seed=Randomness(seed or 0).seed,
            **sets,
            encoder=read_for(sets['train'], weights, branch, seed, chosen.preprocess),
            device=device,
            precision=resolve_precision(precision, device),
            weights=str(weights),
            out=target,
            work_dir=Path(work_dir).expanduser() if work_dir else None,
            resume=resume,
        )
        scores, (left_train, left_test) = run_on_usable(chosen, task)
        result = dict(
            protocol=protocol,
            **scores,
            recipe=str(recipe or 'default'),
            settings=asdict(chosen),
            **_describe(chosen, task),
            dataset=dataset and str(dataset),
            data=_describe_set(task.train, data or val_data, left_train),
            val_data=_describe_set(task.test, val_data or data, left_test),
        )
        text = json.dumps(result, indent=2) + '\n'
        if rank() == 0:
            print(f'{protocol}: {chosen.summary(result)}\n{_provenance(result)}')
            if target:
                write_whole(target, text.encode())
    return json.loads(text)


def _read_recipe(
    protocol: str, recipe: str | Path | None, options: Mapping[str, Any]
) -> Protocol:
    kind = PROTOCOLS[protocol]
    named = recipe not in (None, 'default')
    written = (
        read_benchmark(protocol, str(recipe), f'{protocol} recipe') if named else {}
    )
    # A recipe's value replaces the default whole; only options merge into dicts.
    return construct(kind, overridden(asdict(kind()) | written, {}, options), protocol)


def _describe(protocol: Protocol, task: Task) -> dict[str, Any]:
    encoder = task.encoder
    skipped = getattr(protocol, 'before_norm', False) and encoder.backbone.final_norm
    return dict(
        metric=task.metric,
        images_in_both_sets=task.shared,
        weights=encoder.source,
        weights_fingerprint=encoder.fingerprint(),
        picked_on_val_data=encoder.was_picked_on(task.test),
        branch=encoder.branch,
        feature=f'{"before" if skipped else "after"} the final norm',
        preprocess=asdict(protocol.test_view(encoder)),
        precision=task.precision,
        seed=task.seed,
        selfsup=selfsup.__version__,
    )


def _describe_set(
    images: ImageSource, path: str | Path | None, faults: Faults
) -> dict[str, Any]:
    return dict(
        path=str(path),
        images=len(images) - len(faults),
        unreadable=[images.path(index) for index in faults],
        classes=len(images.classes),
        identity=images.identity(),
    )


def _provenance(result: Mapping[str, Any]) -> str:
    scored = result['val_data']
    line = (
        f'{result.get("images", scored["images"]):,} images of {scored["path"]}; '
        f'{result["branch"]} weights of {result["weights"]}'
    )
    if left := {*result['data']['unreadable'], *scored['unreadable']}:
        line += f'\n{len(left):,} unreadable image(s) were left out.'
    if result['picked_on_val_data']:
        line += (
            "\nThese images picked this checkpoint as its run's best, so the score is "
            'optimistic.'
        )
    return line
