import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_VIT
from scipy.fft import dctn

import selfsup
from selfsup import UserError
from selfsup.models.backbones import ConvNet, MaskedViT
from selfsup.models.layers.dct_stem import DCTStem


@pytest.mark.parametrize('channels', [1, 3, 13])
def test_it_gives_the_standardised_cosine_transform_of_each_patch(channels):
    images = torch.randn(5, channels, 8, 6)
    patches = F.pad(images, [1] * 4).unfold(2, 4, 2).unfold(3, 4, 2).numpy()
    spectrum = dctn(patches, axes=(1, 4, 5), norm='ortho').transpose(0, 1, 4, 5, 2, 3)
    kept = spectrum[:, 0], spectrum[:, 1:, :2, :2]
    x = np.concatenate([part.reshape(5, -1, 4, 3) for part in kept], axis=1)
    x -= x.mean((0, 2, 3), keepdims=True)
    x /= np.sqrt(x.var((0, 2, 3), keepdims=True) + 2e-3)
    expected = np.concatenate([x.clip(0), (-x).clip(0)], axis=1)
    np.testing.assert_allclose(DCTStem(channels)(images), expected, atol=1e-5)


def test_its_stride_counts_in_both_backbones():
    images = torch.randn(2, 3, 16, 24)
    maps = ConvNet([4, 8], [2, 1], dct_stem=True).feature_maps(images)
    assert {stride: x.shape[2:] for stride, x in maps.items()} == {
        2: (8, 12),
        4: (4, 6),
    }
    vit = MaskedViT(SMALL_VIT, 16, 8, stem_channels=[4, 8], dct_stem=True)
    assert vit.feature_maps(images)[8].shape[2:] == (2, 3)
    with pytest.raises(UserError, match='stem_channels'):
        MaskedViT(SMALL_VIT, dct_stem=True)


@pytest.mark.slow
@pytest.mark.parametrize('config', ['simclr/small', 'dinov2/tiny'])
def test_it_exports_to_onnx_at_any_size(config, tmp_path):
    result = selfsup.convert(f'random:{config}', 'onnx', tmp_path / 'x.onnx')
    assert len(result['errors']) == 2
