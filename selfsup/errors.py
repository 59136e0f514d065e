"""Exceptions for errors that the user can fix, and checks of option values."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# torch raises RuntimeError for a lost peer, a dead worker or a device failure, but
# also for a wrong shape. Only the message distinguishes them.
_TRANSIENT_PATTERN = re.compile(
    'CUDA|CUBLAS|CUDNN|cuDNN|NCCL|[Gg]loo|[Cc]onnect|[Ss]ocket|[Tt]imed out|[Tt]imeout'
    '|DataLoader worker'
)
_PERMANENT_PATTERN = re.compile(
    'device-side assert|no kernel image|not implemented for'
)


class UserError(Exception):
    """An error that the user can fix. The message gives the cause and the fix.

    The command line prints it without a traceback.
    """


class Diverged(UserError):
    """The loss or the features are NaN or infinite. Raised on all ranks."""


class LoaderFailed(UserError):
    """A data loader worker hangs or has died. A restart may help."""


class Stopped(SystemExit):
    """A signal stopped the run, after its state was saved. Raised on all ranks.

    Attributes:
        number: The signal number. The exit status is 128 + `number`.
    """

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


class Unreadable(UserError):
    """One image cannot be used. The message names it, and callers may skip it."""


class InvalidPixels(UserError):
    """An image's pixels cannot be used.

    The message is a sentence without its subject, such as 'has 4 channel(s), ...'. The
    caller puts the image's name in front.
    """


def is_transient(error: BaseException) -> bool:
    """Return whether `error` is a hardware, network or worker failure.

    A restart may fix such an error. Any other error would happen again.
    """
    if isinstance(error, LoaderFailed):
        return True
    if not isinstance(error, RuntimeError) or isinstance(error, NotImplementedError):
        return False
    text = f'{type(error).__name__}: {error}'
    looks_transient = text.startswith('Dist') or _TRANSIENT_PATTERN.search(text)
    return bool(looks_transient) and not _PERMANENT_PATTERN.search(text)


@contextmanager
def explain_dead_workers() -> Iterator[None]:
    """Convert torch's error about a dead data loader worker to `LoaderFailed`.

    torch raises it from a signal handler, so it can appear at any line of the block.
    """
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith('DataLoader worker (pid'):
            raise
        raise LoaderFailed(
            f'A loader worker has died: {one_line(error)} If it was killed, the '
            'host most likely ran out of memory: lower num_workers or cache_gb. '
            '--resume continues a run from its last checkpoint.'
        ) from error


def suggest(word: object, known: Collection[str], usual: Collection[str] = ()) -> str:
    """Return a hint for an error message: the closest match, or the valid choices.

    Args:
        word: The unknown value.
        known: All valid values.
        usual: The values to list if none is close to `word`. Defaults to `known`.
    """
    by_lowercase = {name.lower(): name for name in known}
    if matches := difflib.get_close_matches(str(word).lower(), by_lowercase, n=1):
        return f'Did you mean {by_lowercase[matches[0]]!r}?'
    listed = ', '.join(sorted(usual or known))
    return f'Choose from: {listed}.' if listed else 'There are none.'


def one_line(reason: object) -> str:
    """Return another library's message as one line of at most 600 characters."""
    return ' '.join(str(reason).split())[:600]


def check_choice(what: str, value: object, known: Collection[str]) -> None:
    """Raise `UserError` unless `value` is in `known`. `what` names the option."""
    if value not in known:
        raise UserError(f'Unknown {what} {value!r}. {suggest(value, known)}')


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise `UserError` unless `value` is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise UserError(f'{name} must be an integer >= {minimum}, not {value!r}.')


def check_range(name: str, value: object, low: float, high: float) -> None:
    """Raise `UserError` unless `value` is a number in [low, high]."""
    if not isinstance(value, int | float) or not low <= value <= high:
        raise UserError(f'{name} must be a number from {low} to {high}, not {value!r}.')


def check_positive(name: str, value: object) -> None:
    """Raise `UserError` unless `value` is a finite number above zero."""
    if not isinstance(value, int | float) or not 0 < value < float('inf'):
        raise UserError(f'{name} must be a number above 0, not {value!r}.')


def check_flag(name: str, value: object) -> None:
    """Raise `UserError` unless `value` is a bool. The string 'off' would be truthy."""
    if not isinstance(value, bool):
        raise UserError(f'{name} must be True or False, not {value!r}.')


def check_subclass(kind: object, base: type, module: str) -> None:
    """Raise `UserError` unless `kind` is a subclass of `base`.

    Args:
        module: The public module that exports `base`, for the error message.
    """
    if not (isinstance(kind, type) and issubclass(kind, base)):
        name = getattr(kind, '__name__', kind)
        raise UserError(f'{name} must be a subclass of {module}.{base.__name__}.')


def check_instance(value: object, base: type, module: str) -> None:
    """Raise `UserError` unless `value` is an instance of `base`, from `module`."""
    check_subclass(type(value), base, module)


def construct[T](
    factory: Callable[..., T], options: Mapping[str, Any], name: str | None = None
) -> T:
    """Return `factory(**options)`, and report invalid options as a `UserError`.

    Args:
        options: Keyword arguments from a config. Unknown keys are rejected, and so are
            non-bool values for parameters annotated as `bool`.
        name: The prefix of error messages. Defaults to the name of `factory`.
    """
    name = name or factory.__name__
    if not isinstance(options, Mapping):
        raise UserError(f'{name} takes a dict of options, not {options!r}.')
    parameters = inspect.signature(factory).parameters
    accepts_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        for key, value in options.items():
            if not accepts_kwargs:
                check_choice('option', key, parameters)
            if key in parameters and parameters[key].annotation is bool:
                check_flag(key, value)
        return factory(**options)
    except (UserError, AssertionError, KeyError, TypeError, ValueError) as error:
        raise UserError(f'{name}: {error}') from error
