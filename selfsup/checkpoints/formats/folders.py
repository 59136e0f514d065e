"""Read model folders of transformers and timm, from a disk or the Hugging Face Hub."""

import json
from pathlib import Path

from selfsup.checkpoints.formats import timm, transformers
from selfsup.checkpoints.formats.safe_load import INDEX_SUFFIX, read_index, safe_load
from selfsup.checkpoints.formats.standard import (
    default_preprocess,
    print_assumed_statistics,
)
from selfsup.checkpoints.formats.wrappers import tensors_under
from selfsup.distributed.console import spinner
from selfsup.errors import UserError, one_line
from selfsup.models.encoder import Encoder

WEIGHT_FILES = tuple(
    name + suffix
    for name in ('model.safetensors', 'pytorch_model.bin')
    for suffix in ('', INDEX_SUFFIX)
)


def weight_file(folder: Path) -> Path | None:
    """Return the file in a model folder that has the weights or lists their shards."""
    return next((folder / n for n in WEIGHT_FILES if (folder / n).is_file()), None)


def read_folder(folder: Path, source: str) -> Encoder:
    """Read a model folder that was saved by transformers or timm."""
    if not (file := weight_file(folder)):
        raise UserError(f'{source} has none of {", ".join(WEIGHT_FILES)}.')
    state = tensors_under(safe_load(file))
    processor = folder / 'preprocessor_config.json'
    try:
        model_config = json.loads((folder / 'config.json').read_bytes())
        if 'architecture' in model_config:
            return timm.read_folder(model_config, state, source)
        backbone, config = transformers.read_model(model_config, state, source)
        channels = config['in_channels']
        if processor.is_file():
            preprocess = transformers.read_processor(
                json.loads(processor.read_bytes()), channels
            )
        else:
            preprocess = default_preprocess(config, channels)
            print_assumed_statistics(source, preprocess)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'The configs in {source} cannot be read: {error!r}.'
        ) from error
    return Encoder(backbone, config, preprocess, source, 'published')


def read_hub(name: str) -> Encoder:
    """Load a model from the Hugging Face Hub. Its code is never downloaded."""
    for weights in WEIGHT_FILES:
        folder = _download(name, ['config.json', 'preprocessor_config.json', weights])
        if file := weight_file(folder):
            if file.name.endswith(INDEX_SUFFIX):
                folder = _download(name, list(read_index(file)), revision=folder.name)
            break
    return read_folder(folder, f'hf:{name}')


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    """Download those of `files` that exist. The folder is named after its revision."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        """The Hub would draw three bars over our output, even for cached files."""

        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | dict(disable=True))

    try:
        with spinner(f'Getting hf:{name}'):
            folder = snapshot_download(
                name, revision=revision, allow_patterns=files, tqdm_class=NoBar
            )
        return Path(folder)
    except Exception as error:  # The Hub's errors have no common base class.
        raise UserError(f'Cannot get hf:{name}: {one_line(error)}') from error
