import pytest
import torch


@pytest.fixture
def saved(tmp_path):
    def save(contents, **options):
        torch.save(contents, tmp_path / 'weights.pth.tar', **options)
        return tmp_path / 'weights.pth.tar'

    return save
