"""Mistakes that the user can mend, each told in one message."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar('T')

# torch raises RuntimeError for a lost peer, a dead worker and a device's fault, but
# also for a wrong shape. Only the message tells them apart.
_MAY_PASS = re.compile(
    'CUDA|CUBLAS|CUDNN|cuDNN|NCCL|[Gg]loo|[Cc]onnect|[Ss]ocket|[Tt]imed out|[Tt]imeout'
    '|DataLoader worker'
)
_WILL_RECUR = re.compile('device-side assert|no kernel image|not implemented for')


class UserError(Exception):
    """Names the cause and the mend. The command line prints it without a traceback."""


class Diverged(UserError):
    """Weights give losses or features that are not finite. All ranks raise it."""


class LoaderFailed(UserError):
    """A loader worker hangs or has died. A restart may help."""


class Stopped(SystemExit):
    """A signal has ended a run, once it was saved. All ranks raise it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


class Unreadable(UserError):
    """One image cannot be used. The message names it, and the work may go on."""


class InvalidPixels(UserError):
    """Why some pixels cannot be used, as a sentence that lacks the image's name."""


def is_transient(error: BaseException) -> bool:
    """Tell a fault of the machines from one that the same run would meet again."""
    if isinstance(error, LoaderFailed):
        return True
    if not isinstance(error, RuntimeError) or isinstance(error, NotImplementedError):
        return False
    text = f'{type(error).__name__}: {error}'
    of_machines = text.startswith('Dist') or _MAY_PASS.search(text)
    return bool(of_machines) and not _WILL_RECUR.search(text)


@contextmanager
def explain_dead_workers() -> Iterator[None]:
    """torch reports a worker's death from a signal handler, so at any line."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith('DataLoader worker (pid'):
            raise
        raise LoaderFailed(
            f'A loader worker has died: {one_line(error)} If it was killed, the '
            "host's memory has most likely run out: lower num_workers or cache_gb. "
            '--resume continues a run from its last checkpoint.'
        ) from error


def suggest(word: object, known: Collection[str], usual: Collection[str] = ()) -> str:
    """Return a sentence that offers the nearest known word, or else the usual ones."""
    by_lower = {name.lower(): name for name in known}
    if near := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f'Did you mean {by_lower[near[0]]!r}?'
    listed = ', '.join(sorted(usual or known))
    return f'Choose from: {listed}.' if listed else 'There are none.'


def one_line(reason: object) -> str:
    """Fit another library's message into one of ours."""
    return ' '.join(str(reason).split())[:600]


def check_choice(what: str, value: object, known: Collection[str]) -> None:
    """Refuse a `value` that is not one of `known`."""
    if value not in known:
        raise UserError(f'Unknown {what} {value!r}. {suggest(value, known)}')


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a `value` that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UserError(f'{name} must be a whole number >= {least}, not {value!r}.')


def check_range(name: str, value: object, low: float, high: float) -> None:
    """Refuse a `value` that is not a number in [low, high]."""
    if not isinstance(value, int | float) or not low <= value <= high:
        raise UserError(f'{name} must be a number from {low} to {high}, not {value!r}.')


def check_positive(name: str, value: object) -> None:
    """Refuse a `value` that is not a finite number above zero."""
    if not isinstance(value, int | float) or not 0 < value < float('inf'):
        raise UserError(f'{name} must be a number above 0, not {value!r}.')


def check_flag(name: str, value: object) -> None:
    """Refuse what is not a bool: the text 'off' would count as true."""
    if not isinstance(value, bool):
        raise UserError(f'{name} must be True or False, not {value!r}.')


def check_subclass(kind: object, base: type, module: str) -> None:
    """Refuse a class that is not derived from `base`, which `module` exports."""
    if not (isinstance(kind, type) and issubclass(kind, base)):
        name = getattr(kind, '__name__', kind)
        raise UserError(f'{name} must be a subclass of {module}.{base.__name__}.')


def check_instance(value: object, base: type, module: str) -> None:
    """Refuse an object whose class is not derived from `base`."""
    check_subclass(type(value), base, module)


def construct(
    factory: Callable[..., T], options: Mapping[str, Any], name: str | None = None
) -> T:
    """Call `factory` with options from a config, and report bad ones under `name`."""
    name = name or factory.__name__
    if not isinstance(options, Mapping):
        raise UserError(f'{name} takes a dict of options, not {options!r}.')
    parameters = inspect.signature(factory).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        for key, value in options.items():
            if not takes_any:
                check_choice('option', key, parameters)
            if key in parameters and parameters[key].annotation is bool:
                check_flag(key, value)
        return factory(**options)
    except (UserError, AssertionError, KeyError, TypeError, ValueError) as error:
        raise UserError(f'{name}: {error}') from error
