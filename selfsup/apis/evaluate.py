"""`selfsup eval`: evaluate an encoder with a protocol such as kNN or linear probing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import get_rank

from selfsup.apis.options import with_named_options
from selfsup.checkpoints.input_adaptation import load_encoder_for
from selfsup.checkpoints.weights import Weights
from selfsup.checkpoints.work_dir import RESULT, check_no_pretraining_run
from selfsup.config import import_modules, read_benchmark
from selfsup.datasets.sources.in_memory import as_data
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.settings import Randomness
from selfsup.errors import UserError, construct
from selfsup.evaluation.analysis import describe_model
from selfsup.evaluation.protocols import Protocol, Task
from selfsup.evaluation.protocols.dataset_layout import DatasetLayout
from selfsup.evaluation.protocols.run import (
    build_protocol,
    describe_sources,
    run_protocol,
)
from selfsup.evaluation.protocols.supervised import Supervised
from selfsup.evaluation.protocols.training import Training
from selfsup.evaluation.results import as_json, finish_work_dir, write_result
from selfsup.fileio import check_work_dir, prepare_output, read_result
from selfsup.ops.precision import resolve_precision
from selfsup.sizes import Size


def evaluate(
    protocol: str | type[Protocol],
    weights: Weights,
    *,
    data: Any = None,
    val_data: Any = None,
    recipe: str | Path | None = None,
    dataset: str | Path | None = None,
    out: str | Path | None = None,
    compare: Weights | None = None,
    work_dir: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    image_size: Size | str | None = None,
    resume: bool = False,
    branch: str | None = None,
    precision: str = 'auto',
    device: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Evaluate an encoder with a protocol. Under torchrun it uses all ranks.

    Arguments that are not listed here are the same as for `train` and `load`.

    Args:
        protocol: A name in the registry `PROTOCOLS`, or a subclass of `Protocol`.
        data: Labelled training images, or the folder of `dataset`.
        val_data: Labelled images to evaluate on. Defaults to the validation split of
            `data`, which is made if there is none.
        recipe: A file with the protocol's settings, or the name of a shipped one.
        dataset: A file that describes a public dataset, or the name of a shipped one.
        out: A JSON file to write the result to.
        compare: For `saliency`, the weights of the other encoder.
        work_dir: For `logistic`, `linear` and `finetune`, the folder for the model.
        resume: For `linear` and `finetune`, resume the run in `work_dir`. With more
            `epochs`, a finished run is trained longer.
        cfg_options: Overrides of the recipe. The named arguments take precedence.

    Returns:
        The scores in percent, with a description of the settings, weights and data.
    """
    import_modules(imports)
    data, val_data = as_data(data, 'data'), as_data(val_data, 'val_data')
    named = dict(epochs=epochs, batch_size=batch_size, lr=lr, compare=compare)
    given = {key: value for key, value in named.items() if value is not None}
    cfg_options = with_named_options(cfg_options, image_size)
    name = getattr(protocol, '__name__', protocol)
    if unused := given.keys() - vars(build_protocol(protocol, None)):
        raise UserError(f'{name} takes no --{min(unused).replace("_", "-")}.')
    evaluator = build_protocol(protocol, recipe, cfg_options, given)
    if work_dir and not isinstance(evaluator, Supervised):
        raise UserError(
            f'{name} trains no model to keep, so it takes no --work-dir. Use logistic, '
            'linear or finetune.'
        )
    if resume and not isinstance(evaluator, Training):
        raise UserError(f'{name} has no checkpoints, so it takes no --resume.')
    layout_options = read_benchmark('datasets', dataset, 'data set') if dataset else {}
    layout = construct(DatasetLayout, layout_options, 'dataset')
    inputs = (data, val_data, weights, compare)
    target = None if out is None else prepare_output(out, '.json', inputs)
    if target and protocol == 'saliency':  # Its image must not be saved in the data.
        prepare_output(target.with_suffix('.jpg'), '.jpg', (data, val_data))
    folder = Path(work_dir).expanduser() if work_dir else None
    if folder:
        check_work_dir(folder, (data, val_data))
        check_no_pretraining_run(folder)
        if (earlier := read_result(folder / RESULT)) and 'protocol' not in earlier:
            raise UserError(f'{folder} holds a transfer run. Pass another --work-dir.')

    with distributed_context(device) as own_device:
        splits, data, val_data = layout.open(evaluator, data, val_data, folder)
        task = Task(
            seed=Randomness(seed or 0).seed,
            **splits,
            encoder=load_encoder_for(
                [splits['train']]
                if splits['same_images']
                else [splits['train'], splits['test']],
                weights,
                branch,
                seed,
                evaluator.preprocess,
            ),
            device=own_device,
            precision=resolve_precision(precision, own_device),
            weights=str(weights) if isinstance(weights, str | Path) else '',
            out=target,
            work_dir=folder,
            resume=resume,
        )
        result = as_json(
            dict(
                protocol=name,
                **run_protocol(evaluator, task, data, val_data),
                recipe=str(recipe or 'default'),
                dataset=dataset and str(dataset),
            )
        )
        if get_rank() == 0:
            summary = f'{name}: {evaluator.summary(result)}\n{describe_sources(result)}'
            print(summary, *describe_model(result), sep='\n')
            if 'model' in result:
                finish_work_dir(result)
            elif 'by_class' in result:
                print('To keep the classifier for `selfsup predict`, pass --work-dir.')
        write_result(result, target)
    return result
