"""Turn a command line into the arguments of a function in `selfsup.apis`."""

import argparse
import ast
from collections.abc import Sequence
from typing import Any

from selfsup.cli.parser import RESUME_FILE, Parser, build_parser
from selfsup.errors import UserError


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError) as error:
        raise UserError(
            f"{text} is not a Python literal such as {{'type': 'SGD', 'lr': 0.1}}."
        ) from error


def parse_options(pairs: list[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE strings of `--cfg-options` into a dict by dotted key.

    Values use MMEngine's syntax. A value that contains `{` is a Python literal.
    """
    from mmengine.config import DictAction

    options: dict[str, Any] = {}
    for pair in pairs:
        key, _, text = pair.partition('=')
        if '{' in text:  # MMEngine's syntax has no dicts.
            options[key] = _literal(text)
            continue
        parsed = argparse.Namespace()
        try:
            DictAction([], 'options')(None, parsed, [pair])
        except (AssertionError, ValueError) as error:
            raise UserError(f'--cfg-options takes KEY=VALUE, not {pair!r}.') from error
        options.update(parsed.options)
    return options


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the arguments that were given, and the API's name under 'function'."""
    # torch.distributed.launch adds this option, and sets LOCAL_RANK too.
    launcher = Parser(add_help=False, allow_abbrev=False)
    launcher.add_argument('--local-rank', '--local_rank', type=int)
    args = _with_plain_resume(launcher.parse_known_args(argv)[1])
    namespace, unknown = build_parser().parse_known_args(args)
    if unknown:
        raise UserError(
            f'unrecognized arguments: {" ".join(unknown)}. See `selfsup {args[0]} '
            '--help`.'
        )
    given = vars(namespace)
    if given.pop('takes_path', False):
        if len(paths := [x for x in (given['path'], given.pop('data')) if x]) != 1:
            raise UserError('Give the images either as PATH or with --data.')
        given['path'] = paths[0]
    return {name: value for name, value in given.items() if value is not None}


def _with_plain_resume(args: list[str]) -> list[str]:
    """Rewrite `--resume auto` and `--resume FILE.pth` so that `--resume` is a flag.

    If `--resume` took an optional value, argparse would consume CONFIG as that value.
    """
    args = [
        part
        for word in args
        for part in (word.split('=', 1) if word.startswith('--resume=') else [word])
    ]
    if '--resume' in args[:-1]:
        index = args.index('--resume')
        if args[index + 1] == 'auto':
            del args[index + 1]
        elif args[0] == 'train' and args[index + 1].endswith('.pth'):
            args[index] = RESUME_FILE
    return args
