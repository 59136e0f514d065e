"""Compiling: whole graphs, made once, and a way on where there is no compiler."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    QUICK,
    assert_same_weights,
    log_of,
    on_ranks,
    quick_train,
    run,
    train_small,
    with_hook,
)
from mmengine.dist import get_rank

from selfsup import UserError
from selfsup.config import load_config, shipped_configs
from selfsup.engine import train_setup

SLOW = pytest.mark.slow
COMPILE = {'compile': True, 'default_hooks.monitor': None}
# A ConvNet has no blocks to compile.
COMPILED = [
    name for name in shipped_configs() if 'ConvNet' not in str(load_config(name).model)
]


@pytest.fixture
def graphs(monkeypatch):
    """Dynamo's graphs, as they are made. A break in one is an error."""
    made, compile_module = [], torch.nn.Module.compile

    def backend(graph, inputs):
        made.append(graph)
        return graph.forward

    def compile_strictly(module, **options):
        compile_module(module, fullgraph=True, backend=backend, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch.nn.Module, 'compile', compile_strictly)
    monkeypatch.setattr(train_setup, 'probe_compile_error', lambda device: None)
    return made


def test_each_block_compiles_to_one_graph_that_all_blocks_share(
    graphs, images, tmp_path
):
    options = {
        'model.backbone.arch.num_layers': 4,
        'model.backbone.pool': 'cls',
        'model.backbone.stem_channels': [],
    }
    quick_train(images, tmp_path, COMPILE | options)
    assert len(graphs) == 3 * 2  # three views, through a full block and the last one


def check_only_the_first_step_compiles(name, graphs, images, work_dir, options=None):
    counts = []
    hook = with_hook(after_train_iter=lambda *_, **__: counts.append(len(graphs)))
    # Two epochs, with features scored between them.
    train_small(name, images, work_dir, {'compile': True} | hook | (options or {}))
    assert 0 < counts[0] == len(graphs), counts


@SLOW
@pytest.mark.parametrize('name', COMPILED)
def test_no_shipped_recipe_compiles_after_its_first_step(
    name, graphs, images, tmp_path
):
    check_only_the_first_step_compiles(name, graphs, images, tmp_path)


@SLOW
def test_synchronised_batch_norm_breaks_no_graph(graphs, images, tmp_path):
    def check():
        for chunk in (None, 2):
            graphs.clear()
            torch.compiler.reset()
            check_only_the_first_step_compiles(
                'byol/resnet18_cifar',
                graphs,
                images,
                tmp_path / str(chunk),
                {'micro_batch': chunk},
            )
            assert all('sum_over_ranks' in graph.code for graph in graphs)

    on_ranks(2, tmp_path, check)


@pytest.mark.slow
def test_chunks_are_recomputed_by_the_graphs_of_their_first_pass(
    graphs, images, tmp_path, monkeypatch
):
    """On a GPU autograd has a thread of its own, with other settings."""
    backward = torch.autograd.backward

    def as_on_a_gpu(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return backward(*args, **kwargs)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(backward, *args, **kwargs).result()

    monkeypatch.setattr(torch.autograd, 'backward', as_on_a_gpu)
    options = {'micro_batch': 3, 'model.backbone.drop_path_rate': 0.2}
    eager = quick_train(images, tmp_path / 'eager', options)
    compiled = quick_train(images, tmp_path / 'compiled', options | COMPILE)
    assert graphs
    assert_same_weights(eager, compiled, atol=1e-5)


@SLOW
@pytest.mark.parametrize('verb', ['train', 'check'])
def test_without_a_compiler_the_run_says_so_once_and_goes_on(verb, images, tmp_path):
    load_config('msn/tiny', QUICK, COMPILE).dump(tmp_path / 'config.py')
    command = [sys.executable, '-m', 'selfsup', verb, 'config.py', '--data', images]
    command += ['--batch-size', 8, '--epochs', 1] + ['--seconds', 1] * (verb == 'check')
    env = dict(CXX='no-such-compiler', TORCHINDUCTOR_CACHE_DIR=str(tmp_path / 'cache'))
    done = run(*command, cwd=tmp_path, env=env)
    assert (done.returncode, done.stderr) == (0, '')
    assert done.stdout.count('Running without torch.compile') == 1
    assert 'no-such-compiler' in done.stdout and 'blocks compiled' not in done.stdout


def test_if_one_rank_cannot_compile_none_does(images, tmp_path, monkeypatch):
    def compile_on_rank_0(function, **options):
        if get_rank():
            raise FileNotFoundError('Python.h')
        return function

    monkeypatch.setattr(torch, 'compile', compile_on_rank_0)
    on_ranks(2, tmp_path, lambda: quick_train(images, tmp_path, COMPILE, epochs=1))
    log = log_of(tmp_path)
    assert 'FileNotFoundError: Python.h' in log and 'blocks compiled' not in log


def test_a_backbone_that_does_not_compile_gets_the_way_out(
    graphs, images, tmp_path, monkeypatch
):
    def fail(graph, inputs):
        raise ValueError('no lowering')

    def compile_badly(module, **options):
        module._compiled_call_impl = torch.compile(module._call_impl, backend=fail)

    monkeypatch.setattr(torch.nn.Module, 'compile', compile_badly)
    with pytest.raises(UserError, match=r'no lowering.*compile=False'):
        quick_train(images, tmp_path, COMPILE)
