"""A CUDA device for machines that have none. Its tensors keep their data on the CPU.

It refuses what CUDA refuses: operators that mix devices, `.numpy()`, CPU tensors for
NCCL, and more memory than it has. It counts the host's waits and the collectives, and
runs backward passes on another thread, as autograd does. NCCL is played by gloo.

It is a simulation: it has no CUDA kernels, autocast, compiling or concurrent streams.
`install` cannot be undone, so call it in a process of its own.
"""

import os
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
# Their result, or its shape, depends on values that the host must wait for.
WAITING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.is_nonzero,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}
# Their indices may be on the host.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@dataclass
class Gpu:
    """The card, and what has happened on it, by the line that caused it."""

    memory: int = 80 * 10**9
    capability: tuple = (9, 0)
    index: int = 0
    held: int = 0
    peak: int = 0
    waits: Counter = field(default_factory=Counter)
    collectives: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)  # bytes, by the kind of thread


GPU = Gpu()
_storages = weakref.WeakSet()


def _map(kind, function, value):
    """Like `tree_map_only`, which would take most of a small step's time."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map(kind, function, each) for each in value])
    if type(value) is dict:
        return {key: _map(kind, function, each) for key, each in value.items()}
    return value


def _caller():
    frame = sys._getframe()
    while frame:
        path, line = frame.f_code.co_filename, frame.f_lineno
        if '/selfsup/' in path and '/tests/' not in path:
            return f'{path.rpartition("/selfsup/")[2]}:{line}'
        frame = frame.f_back
    return 'elsewhere'


def _release(size):
    GPU.held -= size


def _allocate(storage):
    if storage in _storages:
        return
    if GPU.held + storage.nbytes() > GPU.memory:
        raise torch.OutOfMemoryError('CUDA out of memory (simulated).')
    _storages.add(storage)
    GPU.held += storage.nbytes()
    GPU.peak = max(GPU.peak, GPU.held)
    weakref.finalize(storage, _release, storage.nbytes())


class GpuTensor(torch.Tensor):
    """To torch's C++ it is on `meta`: autograd would ask the driver about `cuda`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_meta = True, False

    def __new__(cls, data):
        _allocate(data.untyped_storage())
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            data.shape,
            data.stride(),
            data.storage_offset(),
            dtype=data.dtype,
            device='meta',
        )
        tensor.on_host = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    @property
    def device(self):
        return torch.device('cuda', GPU.index)

    def to(self, *args, **kwargs):
        """Return this very tensor if it is asked to stay where it is."""

        def renamed(device):
            return torch.device('meta') if device.type == 'cuda' else device

        args, kwargs = _map(torch.device, renamed, (args, kwargs))
        return super().to(*args, **kwargs)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        raise RuntimeError('A pickled CUDA tensor would not open without a GPU.')

    def __repr__(self):
        return f'GpuTensor({self.on_host})'


def _is_on_gpu(value):
    return isinstance(value, GpuTensor)


def _note_copy(source, to_gpu, non_blocking):
    if _is_on_gpu(source) == to_gpu:
        return
    if not non_blocking:
        GPU.waits[_caller()] += 1
    if to_gpu:
        on_main = threading.current_thread() is threading.main_thread()
        GPU.uploads['main' if on_main else 'other'] += source.nbytes


def _check_devices(func, args, kwargs, tensors):
    """Refuse host tensors beside the GPU's, and count what the host waits for."""
    op = func.overloadpacket
    if op in INDEXING and _is_on_gpu(args[0]):
        indices = [index for index in args[1] if index is not None]
        if any(not _is_on_gpu(x) or x.dtype == torch.bool for x in indices):
            GPU.waits[_caller()] += 1
        tensors = [x for x in tensors if not any(x is index for index in indices)]
    elif op in WAITING:
        GPU.waits[_caller()] += 1
    if 'device' in kwargs:  # as in `zeros_like(x, device=...)`
        return
    written = args[0] if func._schema.is_mutable and 'out' not in kwargs else None
    for tensor in tensors:
        if not _is_on_gpu(tensor) and (tensor.ndim or tensor is written):
            raise RuntimeError(
                f'Expected all tensors to be on the same device, but {func} got cuda '
                f'and cpu, at {_caller()}.'
            )


def _run_collective(func, args, kwargs, tensors):
    boxed = next(x for x in args if isinstance(x, torch.ScriptObject))
    is_nccl = dist.ProcessGroup.unbox(boxed) is dist.group.WORLD
    if any(_is_on_gpu(tensor) != is_nccl for tensor in tensors):
        raise RuntimeError(f'{func} got tensors of the wrong device, at {_caller()}.')
    if not is_nccl:
        return func(*args, **kwargs)
    GPU.collectives[_caller()] += 1
    *outputs, work = func(*_map(GpuTensor, lambda x: x.on_host, args), **kwargs)
    dist.Work.unbox(work).wait()
    (done := torch.futures.Future()).set_result(args[0])
    return *[args[0]] * len(outputs), _create_work_from_future(done).boxed()


def _run(func, args, kwargs):
    tensors = []
    _map(torch.Tensor, tensors.append, (args, kwargs))
    if func._opname == 'sum_over_ranks':  # Its all-reduce runs below this layer.
        GPU.collectives[_caller()] += 1
    if func.namespace == 'c10d':
        return _run_collective(func, args, kwargs, tensors)
    if kwargs.get('pin_memory'):
        kwargs = dict(kwargs, pin_memory=False)
    device, has_gpu_input = kwargs.get('device'), any(map(_is_on_gpu, tensors))
    to_gpu = has_gpu_input if device is None else device.type != 'cpu'
    if not (to_gpu or has_gpu_input):
        return func(*args, **kwargs)

    if func is aten.copy_.default:
        _note_copy(args[1], _is_on_gpu(args[0]), len(args) > 2 and args[2])
    elif func is aten._to_copy.default:
        _note_copy(args[0], to_gpu, kwargs.get('non_blocking'))
    else:
        _check_devices(func, args, kwargs, tensors)
    plain_args, plain = _map(GpuTensor, lambda x: x.on_host, (args, kwargs))
    if device is not None:
        plain['device'] = torch.device('cpu')
    result = func(*plain_args, **plain)
    if func is aten.copy_.default:
        return args[0]
    if not to_gpu:
        return result
    result = _map(torch.Tensor, GpuTensor, result)
    if func.is_view or func._schema.is_mutable:
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


class _Factories(TorchDispatchMode):
    """Sees the operators that have no tensor of ours among their inputs."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


def _patch_cuda(gpus):
    def set_device(device):
        GPU.index = torch.device(device).index

    def synchronize(device=None):
        GPU.waits[_caller()] += 1

    def reset_peak(device=None):
        GPU.peak = GPU.held

    def properties(device=None):
        return SimpleNamespace(uuid=f'GPU-{GPU.index}', total_memory=GPU.memory)

    constants = dict(
        _lazy_init=None,
        device_count=gpus,
        get_device_name='simulated GPU',
        get_rng_state=torch.zeros(1),
        is_available=True,
        is_bf16_supported=True,
        is_current_stream_capturing=False,
        manual_seed=None,
        manual_seed_all=None,
    )
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    vars(torch.cuda).update(
        Stream=_Stream,
        current_device=lambda: GPU.index,
        current_stream=_Stream,
        get_device_capability=lambda device=None: GPU.capability,
        get_device_properties=properties,
        max_memory_allocated=lambda device=None: GPU.peak,
        max_memory_reserved=lambda device=None: GPU.peak,
        mem_get_info=lambda device=None: (GPU.memory - GPU.held, GPU.memory),
        memory_reserved=lambda device=None: GPU.held,
        reset_peak_memory_stats=reset_peak,
        set_device=set_device,
        stream=nullcontext,
        synchronize=synchronize,
    )


def _patch_threads():
    """Give new threads the device, and give backward passes a thread."""
    run, backward = threading.Thread.run, torch.autograd.backward

    def run_with_device(thread):
        with _Factories():
            run(thread)

    def backward_as_on_cuda(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return backward(*args, **kwargs)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(backward, *args, **kwargs).result()

    threading.Thread.run, torch.autograd.backward = run_with_device, backward_as_on_cuda


def _patch_nccl():
    start = dist.init_process_group

    def start_with_gloo(backend, *args, **kwargs):
        assert backend == 'nccl'
        start('gloo', *args, **kwargs)

    dist.init_process_group = start_with_gloo


def install(**card):
    """Give this process 8 GPUs, unless CUDA_VISIBLE_DEVICES names fewer."""
    visible = os.environ.get('CUDA_VISIBLE_DEVICES', '0,1,2,3,4,5,6,7')
    if not visible:
        return
    # They look for real devices as they are imported.
    import torch._dynamo
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    vars(GPU).update(card)
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(GpuTensor)
    torch._C._ensureCUDADeviceGuardSet()
    # `torch.tensor` then copies from the host.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.accelerator.is_available = lambda: False
    _patch_cuda(len(visible.split(',')))
    _patch_threads()
    _patch_nccl()
    _Factories().__enter__()
