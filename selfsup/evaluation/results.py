"""What the results of `eval`, `test` and `transfer` have in common."""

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
    """Return a result's keys that say what was scored, and by which version."""
    return dict(
        weights=encoder.source,
        weights_fingerprint=encoder.fingerprint(),
        branch=encoder.branch,
        selfsup=__version__,
    )


def as_json(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return `result` as it would be read from its file."""
    return json.loads(json.dumps(storable(result)))


def write_result(result: Mapping[str, Any], *paths: Path | None) -> None:
    """On rank 0, write `result` as JSON to each of `paths` that is not None."""
    text = json.dumps(storable(result), indent=2) + '\n'
    for path in filter(None, paths) if get_rank() == 0 else ():
        write_atomic(path, text.encode())
