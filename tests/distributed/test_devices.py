import pytest
import torch

from selfsup import UserError
from selfsup.distributed import devices
from selfsup.distributed.devices import pick_device


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with no card, whose /dev and PCI bus are both `tmp_path`."""
    monkeypatch.setattr(devices, '_DEVICE_FILES', tmp_path)
    monkeypatch.setattr(devices, '_PCI_DEVICES', tmp_path)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES')
    return tmp_path


def test_a_machine_without_a_card_uses_the_cpu_in_silence(machine, capsys):
    assert pick_device().type == 'cpu' and not capsys.readouterr().err


@pytest.mark.parametrize('file', ['nvidia0', 'nvidia3'])
def test_a_gpu_that_torch_cannot_see_stops_the_run(file, machine, monkeypatch):
    (machine / file).touch()
    with pytest.raises(UserError, match='CUDA build'):
        pick_device()
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')  # hidden on purpose
    assert pick_device().type == 'cpu'


def test_a_card_without_a_driver_is_mentioned(machine, capsys):
    (card := machine / '0000:01:00.0').mkdir()
    (card / 'vendor').write_text('0x10de\n')
    (card / 'class').write_text('0x030200\n')
    assert pick_device().type == 'cpu'
    assert '--gpus all' in capsys.readouterr().err


@pytest.mark.parametrize(
    ('error', 'message'),
    [
        (
            'no kernel image is available for execution on the device',
            r'no kernels for the simulated GPU \(sm_61\); it supports sm_75, sm_90',
        ),
        ('CUDA-capable device(s) is/are busy or unavailable', 'busy.*nvidia-smi'),
    ],
)
def test_a_card_that_runs_no_kernel_is_explained(error, message, simulated):
    def check():
        def fail(*args, **kwargs):
            raise RuntimeError(f'CUDA error: {error}\nCompile with TORCH_USE_CUDA_DSA')

        torch.ones, torch.cuda.get_arch_list = fail, lambda: ['sm_75', 'sm_90']
        with pytest.raises(UserError, match=message):
            pick_device()

    simulated.run(check, capability=(6, 1))


def test_more_ranks_than_gpus_are_refused(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 2)
    monkeypatch.setenv('LOCAL_WORLD_SIZE', '8')
    with pytest.raises(UserError, match=r'8 ranks .* 2 GPU'):
        pick_device()
