"""Runs an export's lines. As a script, it runs in any environment that has torch.

Usage: python -I probe.py JOB.pt, which it replaces with the answer.
"""

import sys
from typing import Any

import torch


def probe(code: str, path: str, inputs: list[torch.Tensor]) -> dict[str, Any]:
    """Return each input's `features`, that the library is `absent`, or a `fault`."""
    imports = [
        line for line in code.splitlines() if line.startswith(('import', 'from'))
    ]
    try:
        exec('\n'.join(imports), {})
    except (ImportError, AssertionError) as error:  # mmdet asserts mmcv's version.
        return dict(absent=str(error))
    features = []
    try:
        for images in inputs:
            names: dict[str, Any] = dict(path=path, images=images)
            with torch.no_grad():
                exec(code, names)
            features.append(torch.as_tensor(names['features']))
    except Exception as error:
        return dict(fault=f'{type(error).__name__}: {error}')
    return dict(features=features)


if __name__ == '__main__':
    torch.save(probe(**torch.load(sys.argv[1], weights_only=True)), sys.argv[1])
