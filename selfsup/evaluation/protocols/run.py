"""Build a protocol from its recipe, run it, and describe the result."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from selfsup.config import apply_options, read_benchmark
from selfsup.datasets.screening import Screened
from selfsup.engine.untrained_statistics import fit_if_untrained
from selfsup.errors import UserError, check_subclass, construct
from selfsup.evaluation.protocols.base import Protocol, Result, Task, as_list
from selfsup.evaluation.protocols.screening import screen_task
from selfsup.evaluation.results import describe_weights
from selfsup.registry import PROTOCOLS, find_component


def build_protocol(
    name: str | type, recipe: str | Path | None, *options: Mapping[str, Any] | None
) -> Protocol:
    """Build a protocol from its defaults, overridden by `recipe`, then `options`."""
    cls: Any = find_component(PROTOCOLS, name)
    check_subclass(cls, Protocol, 'selfsup.evaluation.protocols')
    # Without its own @dataclass, a subclass's new annotations are not fields.
    if inspect.get_annotations(cls) and '__dataclass_fields__' not in vars(cls):
        raise UserError(
            f'{cls.__name__} needs @dataclass, so that its fields can be set.'
        )
    label = getattr(name, '__name__', name)
    recipe_values = {}
    if recipe not in (None, 'default'):
        recipe_values = read_benchmark(str(label), str(recipe), f'{label} recipe')
    # A dict in a recipe replaces the default dict; a dict in `options` is merged.
    defaults = asdict(construct(cls, {}, str(label)))
    return construct(cls, apply_options(defaults | recipe_values, *options), str(label))


def run_protocol(protocol: Protocol, task: Task, data: Any, val_data: Any) -> Result:
    """Run `protocol` and return its scores, settings and inputs. Call on all ranks.

    Args:
        data: The training set as the user gave it, to record in the result.
        val_data: The same for the test set.
    """
    task, train, test = screen_task(protocol, task)
    encoder = task.encoder
    fit_if_untrained(encoder, train, protocol.test_view(encoder), task.device)
    scores = protocol.run(task)
    if task.metric == 'mAP_11_points':  # It is this dataset's definition of mAP.
        scores['mAP'] = scores[task.metric]
    before_norm = (
        getattr(protocol, 'before_norm', False) and encoder.backbone.final_norm
    )
    return dict(
        scores,
        settings={each.name: getattr(protocol, each.name) for each in fields(protocol)},
        metric=task.metric,
        **describe_weights(encoder),
        feature=f'{"before" if before_norm else "after"} the final norm',
        preprocess=asdict(protocol.test_view(encoder)),
        precision=task.precision,
        seed=task.seed,
        images_in_both_sets=len(test if task.same_images else test.copies),
        picked_on_val_data=encoder.was_picked_on(test.source),
        pretrained_on_val_data=encoder.was_trained_on(val_data or data),
        data=_describe_set(train, data or val_data),
        val_data=_describe_set(test, val_data or data),
    )


def _describe_set(images: Screened, path: Any) -> dict[str, Any]:
    return dict(
        path=' + '.join(map(str, as_list(path))),
        images=len(images),
        unreadable=images.paths([*images.errors]),
        repeats=len(images.repeats),
        conflicting_labels=images.paths(images.conflicts),
        copies=images.paths(images.copies),
        skipped=dict(images.source.skipped_files),
        classes=len(images.classes),
        identity=images.source.identity(),
    )


def describe_sources(result: Mapping[str, Any]) -> str:
    """Return text that names a result's images and weights, with any caveats."""
    scored = result['val_data']
    line = (
        f'{result.get("images", scored["images"]):,} images of {scored["path"]}; '
        f'{result["branch"]} weights of {result["weights"]}'
    )
    if count := result.get('learned_from'):
        line += f'; learned from {count:,} images'
    if unreadable := {*result['data']['unreadable'], *scored['unreadable']}:
        line += f'\n{len(unreadable):,} unreadable image(s) were skipped.'
    if copies := scored['copies']:
        line += f'\n{len(copies):,} copies of training images were not scored.'
    if result['pretrained_on_val_data']:
        line += '\nThese images are in the folder that the weights were trained on.'
    if result['picked_on_val_data']:
        line += (
            '\nThis checkpoint was selected as the best of its run on these images, so '
            'the score is optimistic.'
        )
    return line
