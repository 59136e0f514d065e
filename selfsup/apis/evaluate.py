"""`selfsup eval`."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.dist import get_rank

import selfsup
from selfsup.checkpoints.input_adaptation import load_encoder_for
from selfsup.config.load import import_modules, merge_config, read_benchmark
from selfsup.datasets.screening import Screened
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.plan import Randomness
from selfsup.engine.untrained_statistics import fit_if_untrained
from selfsup.errors import UserError, check_choice, construct
from selfsup.evaluation.protocols import PROTOCOLS, Protocol, Task
from selfsup.evaluation.protocols.dataset_layout import DatasetLayout
from selfsup.evaluation.protocols.screening import screen_task
from selfsup.evaluation.protocols.training import Training
from selfsup.fileio import check_work_dir, prepare_output, write_atomic
from selfsup.ops.precision import resolve_precision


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
    layout = construct(DatasetLayout, described, 'dataset')
    inputs = (data, val_data, weights, compare)
    target = None if out is None else prepare_output(out, '.json', inputs)
    if target and protocol == 'saliency':  # Its picture must not join the data.
        prepare_output(target.with_suffix('.jpg'), '.jpg', (data, val_data))
    folder = Path(work_dir).expanduser() if work_dir else None
    if folder:
        check_work_dir(folder, (data, val_data))

    with distributed_context() as device:
        sets = layout.open(chosen, data, val_data)
        task = Task(
            seed=Randomness(seed or 0).seed,
            **sets,
            encoder=load_encoder_for(
                [sets['train']] if sets['one_set'] else [sets['train'], sets['test']],
                weights,
                branch,
                seed,
                chosen.preprocess,
            ),
            device=device,
            precision=resolve_precision(precision, device),
            weights=str(weights),
            out=target,
            work_dir=folder,
            resume=resume,
        )
        task, train, test = screen_task(chosen, task)
        fit_if_untrained(task.encoder, train, chosen.test_view(task.encoder), device)
        scores = chosen.run(task)
        result = dict(
            protocol=protocol,
            **scores,
            recipe=str(recipe or 'default'),
            settings=asdict(chosen),
            **_describe(chosen, task),
            images_in_both_sets=len(test if task.one_set else test.copies),
            picked_on_val_data=task.encoder.was_picked_on(test.source),
            pretrained_on_val_data=task.encoder.was_trained_on(val_data or data),
            dataset=dataset and str(dataset),
            data=_describe_set(train, data or val_data),
            val_data=_describe_set(test, val_data or data),
        )
        text = json.dumps(result, indent=2) + '\n'
        if get_rank() == 0:
            print(f'{protocol}: {chosen.summary(result)}\n{_provenance(result)}')
            if target:
                write_atomic(target, text.encode())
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
    return construct(
        kind, merge_config(asdict(kind()) | written, {}, options), protocol
    )


def _describe(protocol: Protocol, task: Task) -> dict[str, Any]:
    encoder = task.encoder
    skipped = getattr(protocol, 'before_norm', False) and encoder.backbone.final_norm
    return dict(
        metric=task.metric,
        weights=encoder.source,
        weights_fingerprint=encoder.fingerprint(),
        branch=encoder.branch,
        feature=f'{"before" if skipped else "after"} the final norm',
        preprocess=asdict(protocol.test_view(encoder)),
        precision=task.precision,
        seed=task.seed,
        selfsup=selfsup.__version__,
    )


def _describe_set(images: Screened, path: str | Path | None) -> dict[str, Any]:
    return dict(
        path=str(path),
        images=len(images),
        unreadable=images.paths([*images.faults]),
        repeats=len(images.repeats),
        conflicting_labels=images.paths(images.conflicts),
        copies=images.paths(images.copies),
        skipped=dict(images.source.skipped_files),
        classes=len(images.classes),
        identity=images.source.identity(),
    )


def _provenance(result: Mapping[str, Any]) -> str:
    scored = result['val_data']
    line = (
        f'{result.get("images", scored["images"]):,} images of {scored["path"]}; '
        f'{result["branch"]} weights of {result["weights"]}'
    )
    if left := {*result['data']['unreadable'], *scored['unreadable']}:
        line += f'\n{len(left):,} unreadable image(s) were left out.'
    if copies := scored['copies']:
        line += f'\n{len(copies):,} copies of training images were not scored.'
    if result['pretrained_on_val_data']:
        line += '\nThese images lie in the folder that the weights were trained on.'
    if result['picked_on_val_data']:
        line += (
            "\nThese images picked this checkpoint as its run's best, so the score is "
            'optimistic.'
        )
    return line
