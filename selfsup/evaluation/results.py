"""Result helpers shared by `eval`, `test` and `transfer`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import get_rank

from selfsup.config import storable
from selfsup.fileio import write_atomic
from selfsup.models import Encoder
from selfsup.version import __version__


def describe_weights(encoder: Encoder) -> dict[str, Any]:
    """Return the result entries that identify the weights and the selfsup version."""
    return dict(
        weights=encoder.source,
        weights_fingerprint=encoder.fingerprint(),
        branch=encoder.branch,
        selfsup=__version__,
    )


def as_json(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return `result` with plain JSON types, as if read back from its file."""
    return json.loads(json.dumps(storable(result)))


def write_result(result: Mapping[str, Any], *paths: Path | None) -> None:
    """On rank 0, write `result` as JSON to each of `paths` that is not None."""
    text = json.dumps(storable(result), indent=2) + '\n'
    if get_rank() == 0:
        for path in filter(None, paths):
            write_atomic(path, text.encode())
