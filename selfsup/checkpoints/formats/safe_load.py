"""Load torch files and pickles without running any code from them.

Published checkpoints contain option objects, logs and named tuples, so
`weights_only=True` rejects them. Here, every global in a pickle, except those needed to
rebuild tensors, is replaced by a stub that only records its arguments.
"""

import json
import pickle
import re
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from safetensors.torch import load_file

from selfsup.errors import UserError

INDEX_SUFFIX = '.index.json'  # the file that lists the shards of a state dict


class PickleStub(type):
    """A placeholder for a class, function or object in a pickle.

    Each stub is itself a class, because the pickle may call or instantiate it.

    Attributes:
        origin: The dotted name of the global that it replaces.
        args: The arguments that it was called with, and any items added to it.
        state: The value passed to `__setstate__`.
        entries: The items set on it by key.
    """

    origin: str
    args: tuple
    state: Any
    entries: dict

    def __setstate__(cls, state: Any) -> None:
        cls.state = state

    def __setitem__(cls, key: Any, value: Any) -> None:
        cls.entries[key] = value

    def extend(cls, values: Any) -> None:
        """Record items that the pickle adds to a list."""
        cls.args += tuple(values)

    def add(cls, value: Any) -> None:
        """Record an item that the pickle adds to a set or list."""
        cls.args += (value,)

    append = add


def _make_stub(origin: str, args: tuple = ()) -> PickleStub:
    def call(cls: PickleStub, *args: Any, **_: Any) -> PickleStub:
        return _make_stub(origin, args)

    fields: Any = dict(origin=origin, args=args, state=None, entries={}, __new__=call)
    return PickleStub('PickleStub', (), fields)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Return new lambdas, because a pickle can set attributes on what it receives.
        match f'{module}.{name}':
            case 'collections.OrderedDict':
                return OrderedDict
            case 'torch._utils._rebuild_tensor_v2' | 'torch._utils._rebuild_tensor':
                return lambda *args: torch._utils._rebuild_tensor(*args[:4])
            case 'torch._utils._rebuild_parameter':
                return lambda tensor, *_: tensor
            case '_codecs.encode':  # how protocol 2 stores bytes
                return lambda text, *_: str.encode(text, 'latin1')
        return _make_stub(f'{module}.{name}')


def _unpickle(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


_PICKLE = SimpleNamespace(__name__='stub_pickle', Unpickler=_Unpickler, load=_unpickle)


def safe_load(path: Path) -> Any:
    """Return the contents of a safetensors file, a `torch.save` file or a pickle.

    For the index of a sharded state dict, return the tensors of all shards.
    """
    if not path.name.endswith(INDEX_SUFFIX):
        return _load_file(path)
    state = {}
    for name, keys in read_index(path).items():
        if not (shard := path.with_name(name)).is_file():
            raise UserError(f'{path} lists {name}, which is not in the same folder.')
        tensors = _load_file(shard)
        for key in keys:
            if not isinstance(tensors, dict) or key not in tensors:
                raise UserError(f'{shard} lacks {key}, which {path.name} lists.')
            state[key] = tensors[key]
    return state


def read_index(path: Path) -> dict[str, list[str]]:
    """Return the keys in each shard of a state dict, by the shard's file name."""
    shards: dict[str, list[str]] = {}
    try:
        for key, name in json.loads(path.read_bytes())['weight_map'].items():
            # Any other name could reach outside the folder, or match many Hub files.
            if not re.fullmatch(r'\w[\w.-]*', name):
                raise UserError(
                    f'{path} lists {name!r}, which is not a plain file name.'
                )
            shards.setdefault(name, []).append(key)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f'{path} is damaged, or is not an index of shards.') from error
    return shards


def _load_file(path: Path) -> Any:
    with path.open('rb') as file:
        try:
            return _read(path, file)
        except UserError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(
                f'{path} is truncated, damaged or not a checkpoint.'
            ) from error


def _read(path: Path, file: IO[bytes]) -> Any:
    start = file.read(512)
    file.seek(0)
    if start.startswith(b'version https://git-lfs'):
        raise UserError(
            f'{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.'
        )
    if start[8:9] == b'{':
        return load_file(path)
    zipped = start.startswith(b'PK\x03\x04')
    if zipped:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith('constants.pkl') for name in archive.namelist()):
                raise UserError(f'{path} is a TorchScript program. Pass a state dict.')
    elif (first := _unpickle(file)) != torch.serialization.MAGIC_NUMBER:
        return first
    elif tarfile.is_tarfile(path):  # torch.load would extract it.
        raise UserError(f'{path} is a tar archive, not a checkpoint.')
    return torch.load(path, 'cpu', _PICKLE, weights_only=False, mmap=zipped)


def as_tensor(array: Any) -> torch.Tensor:
    """Convert the `PickleStub` of a NumPy float array to a float32 tensor."""
    if array.origin.endswith('_frombuffer'):
        data, dtype, shape, order = array.args[:4]
    else:  # dill passes the state as an argument
        _, shape, dtype, fortran, data = array.state or array.args[2]
        order = 'F' if fortran else 'C'
    kind = {'f2': 'f2', 'f4': 'f4', 'f8': 'f8'}[dtype.args[0]]
    values = np.frombuffer(data, dtype.state[1] + kind).reshape(shape, order=order)
    return torch.from_numpy(values.astype(np.float32))
