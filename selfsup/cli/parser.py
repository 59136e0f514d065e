"""The arguments of the `selfsup` command."""

import argparse
import ast
from collections.abc import Sequence
from typing import Any, NoReturn

import selfsup
from selfsup.distributed.launchers import LAUNCHERS
from selfsup.errors import UserError

_WEIGHTS = 'a work dir, a checkpoint, timm:NAME, hf:NAME or random:CONFIG'


_PROTOCOLS = (
    'knn, linear, logistic, lowshot, finetune, saliency, masking, or one of your own'
)


_FORMATS = (
    'torchvision, timm, transformers, mmpretrain, mmdet, mmseg, detectron2, onnx or '
    'selfsup'
)


_DATA = 'a folder of images, a list file or shards'


_CONFIG = (
    "a config file, or a shipped config's name: msn/vit_b or byol/resnet50 for GPUs, "
    'simsiam/tiny for a CPU, simclr/adapt for --init'
)


_RESUME_FILE = '--checkpoint-to-resume'  # what `--resume FILE.pth` is parsed as


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f'{message}. See `{self.prog} --help`.')


class _Once(argparse.Action):
    """argparse would let a second path replace the first without a word."""

    def __call__(self, parser: Any, given: Any, value: Any, option: Any = None) -> None:
        if getattr(given, self.dest) not in (None, value):
            raise UserError(
                f'{option} was given twice. To use several folders, link them into one '
                'or list their files.'
            )
        setattr(given, self.dest, value)


def _add_path(verb: argparse.ArgumentParser, option: str, **how: Any) -> None:
    verb.add_argument(option, action=_Once, metavar='PATH', **how)


def _add_run(
    verbs: Any, shared: list[argparse.ArgumentParser], name: str, about: str
) -> Any:
    verb = verbs.add_parser(name, parents=shared, help=about)
    verb.set_defaults(function=name)
    add = verb.add_argument
    add('config', metavar='CONFIG', help=_CONFIG)
    _add_path(verb, '--data', help=f'{_DATA}; labels are not needed')
    _add_path(verb, '--val-data', help='labelled images, for a kNN curve')
    add('--init', metavar='WEIGHTS', help=f'start from these: {_WEIGHTS}')
    return add


def _add_test(verbs: Any, shared: list[argparse.ArgumentParser]) -> None:
    about = "score weights with a config's validation"
    verb = verbs.add_parser('test', parents=shared, help=about)
    verb.set_defaults(function='test')
    add = verb.add_argument
    add('config', metavar='CONFIG', help=_CONFIG)
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_path(verb, '--data', help="labelled neighbours; by default the config's")
    _add_path(verb, '--val-data', help="labelled images; by default the config's")
    add('--work-dir', metavar='DIR', help='where to keep the log')
    add('--out', metavar='F.json', help='gets the metrics')


def _add_check(verbs: Any, shared: list[argparse.ArgumentParser]) -> None:
    add = _add_run(verbs, shared, 'check', "try a run's data, memory and speed first")
    add('--out', metavar='F.jpg', help='the sheet of views; by default in work_dirs')
    add('--seconds', type=float, metavar='N', help='how long to try; by default 40')


def _add_pack(verbs: Any) -> None:
    verb = verbs.add_parser('pack', help='copy images into a few large shards')
    verb.set_defaults(function='pack')
    add = verb.add_argument
    add('path', metavar='PATH', help='a folder of images, or a list file')
    add('--out', required=True, metavar='DIR', help='a new folder')
    add('--shard-gb', type=float, metavar='N', help='the size of each; by default 2')
    add('--max-unreadable', type=float, metavar='F', help='a fraction; by default 0.05')


def _add_config(verbs: Any) -> None:
    verb = verbs.add_parser('config', help='write a self-contained config to edit')
    verb.set_defaults(function='write_config')
    verb.add_argument('config', metavar='NAME', help=_CONFIG)
    verb.add_argument('--out', required=True, metavar='F.py')


def _add_embed(verbs: Any, shared: list[argparse.ArgumentParser]) -> None:
    verb = verbs.add_parser('embed', parents=shared, help='turn images into features')
    verb.set_defaults(function='embed')
    add = verb.add_argument
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    add('path', metavar='PATH', help=f'an image, or {_DATA}')
    add(
        '--out',
        required=True,
        metavar='F.npz',
        help='gets `features`, `paths` and `labels`',
    )


def _add_eval(verbs: Any, shared: list[argparse.ArgumentParser]) -> None:
    verb = verbs.add_parser('eval', parents=shared, help='score an encoder')
    verb.set_defaults(function='evaluate')
    add = verb.add_argument
    add('protocol', metavar='PROTOCOL', help=_PROTOCOLS)
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_path(verb, '--data', help='labelled images to learn from')
    _add_path(verb, '--val-data', help='labelled images to score')
    add('--out', metavar='F.json', help='gets the scores and how they were made')
    add('--recipe', metavar='NAME', help="a paper's settings, such as byol, or a file")
    add('--dataset', metavar='NAME', help='a published set in --data, such as food101')
    add('--compare', metavar='WEIGHTS', help='for saliency, the other encoder')


def _add_report(verbs: Any, shared: list[argparse.ArgumentParser]) -> None:
    verb = verbs.add_parser('report', parents=shared, help='show if pretraining helped')
    verb.set_defaults(function='report')
    add = verb.add_argument
    add('work_dirs', nargs='+', metavar='WORK_DIR', help='the runs to show')
    add('--out', metavar='F.html', help='by default report.html in the first work dir')
    _add_path(verb, '--data', help="images to learn from; by default the run's")
    _add_path(verb, '--val-data', help="images to score; by default the run's")
    add('--compare', nargs='+', action='extend', metavar='WEIGHTS', help='score too')


def _add_transfer(verbs: Any, shared: list[argparse.ArgumentParser]) -> None:
    about = 'train and score a detector, a segmenter or a depth head'
    verb = verbs.add_parser('transfer', parents=shared, help=about)
    verb.set_defaults(function='transfer')
    add = verb.add_argument
    add('config', metavar='CONFIG', help='a file, or a name such as small_detection')
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_path(verb, '--data', required=True, help='annotated images, in two splits')
    _add_path(verb, '--val-data', help='score this folder in place of that split')
    add('--out', metavar='F.json', help='gets the scores and how they were made')


def _add_convert(verbs: Any, shared: list[argparse.ArgumentParser]) -> None:
    verb = verbs.add_parser(
        'convert', parents=shared, help='export for another library'
    )
    verb.set_defaults(function='convert')
    add = verb.add_argument
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    add('--to', required=True, metavar='FORMAT', help=_FORMATS)
    add('--out', required=True, metavar='PATH')
    add('--python', metavar='PATH', help='check in the environment of this interpreter')


def build_parser() -> argparse.ArgumentParser:
    building = _Parser(add_help=False)
    add = building.add_argument
    add('--seed', type=int, metavar='N', help='by default 0')
    add(
        '--cfg-options',
        nargs='+',
        action='extend',
        metavar='KEY=VALUE',
        help='change settings by dotted key, as in preprocess.crop=224',
    )
    add(
        '--import',
        dest='imports',
        action='append',
        metavar='MODULE',
        help='a module that registers components of your own',
    )
    computing = _Parser(add_help=False, parents=[building])
    computing.add_argument(
        '--precision',
        choices=['auto', 'amp', 'fp32', 'bf16', 'fp16'],
        help='by default the fastest that the hardware has',
    )
    computing.add_argument(
        '--amp',
        dest='precision',
        action='store_const',
        const='amp',
        help='the same as --precision amp: 16 bits, even where that is slower',
    )
    computing.add_argument(
        '--launcher',
        choices=LAUNCHERS,
        help="by default whichever started this; 'none' keeps srun's tasks apart",
    )
    sizing = _Parser(add_help=False)
    add = sizing.add_argument
    add('--epochs', type=float, metavar='N', help='schedules follow this length')
    add('--batch-size', type=int, metavar='N', help='the global batch, over all ranks')
    training = _Parser(add_help=False, parents=[sizing])
    add = training.add_argument
    add('--work-dir', metavar='DIR', help='where checkpoints and logs go')
    add(
        '--resume',
        action='store_const',
        const=True,
        help="continue the work dir's run, if any. `--resume auto` means the same, and "
        '`train` also takes `--resume FILE.pth`',
    )
    reading = _Parser(add_help=False)
    reading.add_argument(
        '--branch', help="'online' or 'teacher'; by default the method's own choice"
    )

    parser = _Parser(prog='selfsup', description=selfsup.__doc__)
    parser.add_argument('--version', action='version', version=selfsup.__version__)
    verbs = parser.add_subparsers(required=True, metavar='VERB')
    add = _add_run(verbs, [computing, training], 'train', 'pretrain an encoder')
    add(_RESUME_FILE, dest='resume', help=argparse.SUPPRESS)
    _add_test(verbs, [computing])
    _add_check(verbs, [computing, sizing])
    _add_pack(verbs)
    _add_config(verbs)
    _add_embed(verbs, [computing, reading])
    _add_eval(verbs, [computing, reading, training])
    _add_transfer(verbs, [computing, reading, training])
    _add_convert(verbs, [building, reading])
    _add_report(verbs, [computing, reading])
    return parser


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError) as error:
        raise UserError(
            f"{text} is not a Python literal such as {{'type': 'SGD', 'lr': 0.1}}."
        ) from error


def parse_options(pairs: list[str]) -> dict[str, Any]:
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
    """Return a verb's `function` and its arguments, without those that were not given."""
    # torch.distributed.launch adds this option, and sets LOCAL_RANK too.
    launcher = _Parser(add_help=False, allow_abbrev=False)
    launcher.add_argument('--local-rank', '--local_rank', type=int)
    words = _with_plain_resume(launcher.parse_known_args(argv)[1])
    given = vars(build_parser().parse_args(words))
    return {name: value for name, value in given.items() if value is not None}


def _with_plain_resume(words: list[str]) -> list[str]:
    """Remove the value of `--resume`. As an optional one, it would swallow CONFIG."""
    words = [
        part
        for word in words
        for part in (word.split('=', 1) if word.startswith('--resume=') else [word])
    ]
    if '--resume' in words[:-1]:
        place = words.index('--resume')
        if words[place + 1] == 'auto':
            del words[place + 1]
        elif words[0] == 'train' and words[place + 1].endswith('.pth'):
            words[place] = _RESUME_FILE
    return words
