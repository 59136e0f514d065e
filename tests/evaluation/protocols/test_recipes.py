import pytest
from helpers import ROOT

from selfsup.evaluation.protocols.run import build_protocol
from selfsup.registry import PROTOCOLS

RECIPES = [
    (path.parent.name, path.stem)
    for path in sorted(ROOT.glob('configs/benchmarks/*/*.py'))
    if PROTOCOLS.find_registered(path.parent.name)
]


@pytest.mark.parametrize(('protocol', 'recipe'), RECIPES)
def test_each_shipped_recipe_builds_its_protocol(protocol, recipe):
    assert isinstance(build_protocol(protocol, recipe), PROTOCOLS.get(protocol))
