"""Models of format version 1 keep giving the answers that they gave when written.

The files are tiny networks after a few steps. Their large tensors repeat their first
values, so that they compress. Never write them again: add a folder for a new version.
"""

import json
import lzma

import numpy as np
import pytest
from helpers import ROOT

import selfsup

STORED = ROOT / 'tests/assets/models_1'


def answer(name, folder):
    packed = (STORED / f'{name}.pth.xz').read_bytes()
    (folder / 'model.pth').write_bytes(lzma.decompress(packed))
    model = selfsup.load(folder)
    blocks = (np.arange(8 * 12 * 3) ** 2 % 251).astype(np.uint8).reshape(8, 12, 3)
    image = blocks.repeat(8, 0).repeat(8, 1)
    if name == 'classifier':
        assert model.classes == ['blue', 'green', 'red']
        return model.logits(model.preprocess(image)[None]).tolist()
    if name == 'instances':
        model.threshold = 0
        found = model.predict(image)
        return np.c_[found['boxes'], found['scores'], found['labels']][:3].tolist()
    return model.predict(image)['map'][::16, ::12].tolist()


@pytest.mark.parametrize('name', ['classifier', 'instances', 'segmentation', 'depth'])
def test_a_version_1_model_gives_its_stored_answer(name, tmp_path):
    expected = json.loads((STORED / 'answers.json').read_text())[name]
    np.testing.assert_allclose(answer(name, tmp_path), expected, rtol=1e-3, atol=1e-4)
