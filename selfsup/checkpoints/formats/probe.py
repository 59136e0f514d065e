"""Run the code that loads an export, to check it in the target library.

As a script, this file runs in any environment that has torch.

Usage: `python -I probe.py JOB.pt`. The result overwrites JOB.pt.
"""

import sys
from typing import Any

import torch


def probe(
    code: str, path: str, inputs: list[torch.Tensor], output: str
) -> dict[str, Any]:
    """Run `code` on each of the (N, C, H, W) `inputs`.

    Args:
        code: Python that reads `path` and `images`, and sets the variable `output`.

    Returns:
        A dict with one key: `features` (a tensor for each input), `import_error` if the
            library cannot be imported, or `error` if the code fails.
    """
    imports = [
        line for line in code.splitlines() if line.startswith(('import', 'from'))
    ]
    try:
        exec('\n'.join(imports), {})
    except (ImportError, AssertionError) as error:  # mmdet asserts mmcv's version.
        return dict(import_error=str(error))
    features = []
    try:
        for images in inputs:
            namespace: dict[str, Any] = dict(path=path, images=images)
            with torch.no_grad():
                exec(code, namespace)
            features.append(torch.as_tensor(namespace[output]))
    except Exception as error:
        return dict(error=f'{type(error).__name__}: {error}')
    return dict(features=features)


if __name__ == '__main__':
    torch.save(probe(**torch.load(sys.argv[1], weights_only=True)), sys.argv[1])
