"""Two nodes with addresses of their own, in network namespaces joined by a cable."""

import os
import subprocess
import sys

import pytest
from helpers import QUICK, ROOT, assert_same_weights, quick_train, run

from selfsup.config import load_config

pytestmark = pytest.mark.slow
ADDRESSES = ('192.0.2.1', '192.0.2.2')  # reserved for examples


@pytest.fixture
def nodes():
    """Yield, for each node, the start of a command that runs there."""
    names = [f'selfsup{os.getpid()}_{node}' for node in range(2)]
    if run('sh', '-c', f'ip netns add {names[0]}').returncode:
        pytest.skip("needs iproute2, and root's rights")
    cable = f'eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}'
    steps = [f'netns add {names[1]}', f'link add {cable}']
    for name, address in zip(names, ADDRESSES, strict=True):
        steps += [f'-n {name} address add {address}/24 dev eth0']
        steps += [f'-n {name} link set {link} up' for link in ('lo', 'eth0')]
    try:
        for step in steps:
            subprocess.run(['ip', *step.split()], check=True)
        yield [['ip', 'netns', 'exec', name] for name in names]
    finally:
        for name in names:
            run('ip', 'netns', 'delete', name)


@pytest.mark.parametrize('launcher', ['dist_train.sh', 'srun'])
def test_two_nodes_train_the_run_of_one(launcher, nodes, images, tmp_path):
    load_config('msn/tiny', QUICK).dump(config := tmp_path / 'config.py')
    command = ['bash', ROOT / 'tools/dist_train.sh', config, 1]
    if launcher == 'srun':
        command = [sys.executable, ROOT / 'tools/train.py', config]
    command += ['--data', images, '--work-dir', tmp_path / 'two', '--precision', 'fp32']
    command += ['--batch-size', 8, '--epochs', 2]

    def start(node):
        env = dict(MASTER_ADDR=ADDRESSES[0], PYTHON=sys.executable, SELFSUP_TIMEOUT=90)
        if launcher == 'srun':
            slurm = dict(JOB_ID=7, STEP_ID=0, NODEID=node, PROCID=node, LOCALID=0)
            slurm |= dict(STEP_NUM_TASKS=2, STEP_TASKS_PER_NODE='1(x2)')
            env |= {f'SLURM_{name}': value for name, value in slurm.items()}
        else:
            env |= dict(NNODES=2, NODE_RANK=node)
        return subprocess.Popen(
            [*map(str, nodes[node] + command)],
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    started = [start(node) for node in range(2)]
    try:
        output = ''.join(each.communicate(timeout=150)[0] for each in started)
    finally:
        for each in started:
            each.kill()
    assert [each.returncode for each in started] == [0, 0], output
    assert 'Hardware: 2 × cpu' in output
    one = quick_train(images, tmp_path / 'one')
    assert_same_weights(one, tmp_path / 'two', atol=1e-4)
