"""The argument parser of the `selfsup` command."""

import argparse
from typing import Any, NoReturn

import selfsup
from selfsup.distributed.launchers import LAUNCHERS
from selfsup.errors import UserError

_WEIGHTS = 'a work dir, a checkpoint, timm:NAME, hf:NAME or random:CONFIG'


_PROTOCOLS = (
    'knn, linear, logistic, lowshot, finetune, saliency, masking, or a custom one'
)


_FORMATS = (
    'torchvision, timm, transformers, mmpretrain, mmdet, mmseg, detectron2, onnx or '
    'selfsup'
)


_DATA = 'a folder of images, a list file, or tar, zip or parquet files'


_CONFIG = (
    "a config file, or a shipped config's name: msn/vit_b or byol/resnet50 for GPUs, "
    'simsiam/tiny for a CPU, simclr/adapt for --init'
)


RESUME_FILE = '--checkpoint-to-resume'  # what `--resume FILE.pth` is parsed as


class Parser(argparse.ArgumentParser):
    """A parser that raises `UserError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f'{message}. See `{self.prog} --help`.')


class _StoreOnce(argparse.Action):
    """Rejects a second, different value, which argparse would silently accept."""

    def __call__(
        self, parser: Any, namespace: Any, value: Any, option: Any = None
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise UserError(f'{option} was given twice, but takes one path here.')
        setattr(namespace, self.dest, value)


class _StoreOneOrMore(argparse.Action):
    """Stores a path, or a list of them if the option is repeated."""

    def __call__(
        self, parser: Any, namespace: Any, value: Any, option: Any = None
    ) -> None:
        earlier = getattr(namespace, self.dest) or []
        paths = [
            *dict.fromkeys(
                [*([earlier] if isinstance(earlier, str) else earlier), value]
            )
        ]
        setattr(namespace, self.dest, paths if len(paths) > 1 else value)


def _add_data(command: argparse.ArgumentParser, option: str, help: str) -> None:
    help += '; repeat it for several sources'
    command.add_argument(option, action=_StoreOneOrMore, metavar='PATH', help=help)


def _add_images(command: argparse.ArgumentParser, help: str) -> None:
    """Add the argument PATH, which `--data` can give too, as in the other verbs."""
    command.add_argument('path', nargs='?', metavar='PATH', help=help)
    _add_data(command, '--data', 'the same as PATH')
    command.set_defaults(takes_path=True)


def _add_path(command: argparse.ArgumentParser, option: str, **kwargs: Any) -> None:
    command.add_argument(option, action=_StoreOnce, metavar='PATH', **kwargs)


def _add_run(
    commands: Any, parents: list[argparse.ArgumentParser], name: str, summary: str
) -> Any:
    command = commands.add_parser(name, parents=parents, help=summary)
    command.set_defaults(function=name)
    add = command.add_argument
    add(
        'config', metavar='CONFIG', nargs='?' if name == 'check' else None, help=_CONFIG
    )
    _add_data(command, '--data', f'{_DATA}; labels are not needed')
    _add_data(command, '--val-data', 'labelled images, for a kNN curve')
    add('--init', metavar='WEIGHTS', help=f'initial weights: {_WEIGHTS}')
    add('--teacher', metavar='WEIGHTS', help='for distill/*, the weights to learn from')
    return add


def _add_test(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    summary = "evaluate weights with a config's validation settings"
    command = commands.add_parser('test', parents=parents, help=summary)
    command.set_defaults(function='test')
    add = command.add_argument
    add('config', metavar='CONFIG', help=_CONFIG)
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_data(command, '--data', "labelled kNN images (default: the config's)")
    _add_data(command, '--val-data', "labelled test set (default: the config's)")
    add('--work-dir', metavar='DIR', help='where to keep the log')
    add('--out', metavar='F.json', help='output file for the metrics')


def _add_check(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    add = _add_run(
        commands,
        parents,
        'check',
        "test a dataset, or with a CONFIG a run's data, memory and speed",
    )
    add('--out', metavar='F.jpg', help='image of sample views (default: in work_dirs)')
    add('--seconds', type=float, metavar='N', help='time to spend (default: 40)')


def _add_pack(commands: Any) -> None:
    command = commands.add_parser('pack', help='copy images into a few large shards')
    command.set_defaults(function='pack')
    add = command.add_argument
    _add_images(command, 'a folder of images, or a list file')
    add('--out', required=True, metavar='DIR', help='output folder; must not exist')
    add('--shard-gb', type=float, metavar='N', help='GB per shard (default: 2)')
    add(
        '--max-unreadable',
        type=float,
        metavar='F',
        help='allowed fraction of unreadable files (default: 0.05)',
    )


def _add_config(commands: Any) -> None:
    command = commands.add_parser(
        'config', help='list the shipped configs, or write one to edit'
    )
    command.set_defaults(function='write_config')
    command.add_argument('config', nargs='?', metavar='NAME', help=_CONFIG)
    command.add_argument('--out', metavar='F.py', help='default: print the config')


def _add_embed(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    command = commands.add_parser(
        'embed', parents=parents, help='extract image features'
    )
    command.set_defaults(function='embed')
    add = command.add_argument
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_images(command, f'an image, or {_DATA}')
    add(
        '--out',
        required=True,
        metavar='F.npz',
        help='output file, with `features`, `paths` and `labels`',
    )


def _add_predict(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    command = commands.add_parser(
        'predict', parents=parents, help='apply a trained model to images'
    )
    command.set_defaults(function='predict')
    add = command.add_argument
    add('model', metavar='MODEL', help='the work dir of `eval` or `transfer`')
    _add_images(command, f'an image, or {_DATA}')
    add(
        '--out',
        required=True,
        metavar='F.csv|F.json|DIR',
        help='a folder for class or depth maps, and otherwise a file',
    )
    add('--overlays', metavar='DIR', help='also draw the predictions on the images')
    add(
        '--threshold',
        type=float,
        metavar='F',
        help="the lowest confidence of a detection or tag (default: the model's)",
    )


def _add_duplicates(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    command = commands.add_parser(
        'duplicates', parents=parents, help='list copies and near-copies of images'
    )
    command.set_defaults(function='duplicates')
    add = command.add_argument
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_images(command, _DATA)
    add('--out', required=True, metavar='F.csv', help='F.jpg gets a contact sheet')
    _add_data(command, '--against', 'list only copies between PATH and these images')
    add(
        '--min-similarity',
        type=float,
        metavar='F',
        help='lower it to find looser matches (default: 0.97)',
    )


def _add_eval(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    command = commands.add_parser('eval', parents=parents, help='evaluate an encoder')
    command.set_defaults(function='evaluate')
    add = command.add_argument
    add('protocol', metavar='PROTOCOL', help=_PROTOCOLS)
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_data(command, '--data', 'labelled training images')
    _add_data(
        command,
        '--val-data',
        'labelled images to evaluate on (default: a split of --data)',
    )
    add('--out', metavar='F.json', help='output file for the scores and settings')
    add('--recipe', metavar='NAME', help="a paper's settings, such as byol, or a file")
    add('--dataset', metavar='NAME', help='the public dataset in --data, e.g. food101')
    add('--compare', metavar='WEIGHTS', help='for saliency, the other encoder')


def _add_report(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    command = commands.add_parser(
        'report',
        parents=parents,
        help='show if pretraining helped, and which weights to use',
    )
    command.set_defaults(function='report')
    add = command.add_argument
    add('work_dirs', nargs='*', metavar='WEIGHTS', help='work dirs, or other weights')
    add('--out', metavar='F.html', help='default: report.html in the first work dir')
    _add_data(command, '--data', "training images (default: the run's)")
    _add_data(command, '--val-data', "images to evaluate on (default: the run's)")
    add(
        '--compare',
        nargs='+',
        action='extend',
        metavar='WEIGHTS',
        help='other weights to evaluate',
    )


def _add_transfer(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    summary = 'train and evaluate a detector, a segmenter or a depth head'
    command = commands.add_parser('transfer', parents=parents, help=summary)
    command.set_defaults(function='transfer')
    add = command.add_argument
    add('config', metavar='CONFIG', help='a file, or a name such as small_detection')
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    _add_path(command, '--data', required=True, help='a folder of annotated images')
    _add_path(
        command, '--val-data', help='evaluate on this folder, not the second split'
    )
    add('--out', metavar='F.json', help='output file for the scores and settings')


def _add_convert(commands: Any, parents: list[argparse.ArgumentParser]) -> None:
    command = commands.add_parser(
        'convert', parents=parents, help='export for another library'
    )
    command.set_defaults(function='convert')
    add = command.add_argument
    add('weights', metavar='WEIGHTS', help=_WEIGHTS)
    add('--to', required=True, metavar='FORMAT', help=_FORMATS)
    add('--out', required=True, metavar='PATH')
    add('--python', metavar='PATH', help='Python interpreter to verify the export with')


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the `selfsup` command, with all its subcommands."""
    config_args = Parser(add_help=False)
    add = config_args.add_argument
    add('--seed', type=int, metavar='N', help='random seed (default: 0)')
    add(
        '--cfg-options',
        nargs='+',
        action='extend',
        metavar='KEY=VALUE',
        help='override settings by dotted key, as in model.temperature=0.1',
    )
    add(
        '--image-size',
        metavar='N|HxW',
        help='the size of the views in pixels, such as 224 or 256x128 (default: that '
        'of the config or the weights)',
    )
    add(
        '--import',
        dest='imports',
        action='append',
        metavar='MODULE',
        help='a module that registers custom components',
    )
    compute_args = Parser(add_help=False, parents=[config_args])
    compute_args.add_argument(
        '--precision',
        choices=['auto', 'amp', 'fp32', 'bf16', 'fp16'],
        help='default: the fastest that the hardware supports',
    )
    compute_args.add_argument(
        '--amp',
        dest='precision',
        action='store_const',
        const='amp',
        help='the same as --precision amp: 16 bits, even where that is slower',
    )
    compute_args.add_argument(
        '--device', metavar='cpu|cuda|cuda:N', help='default: a GPU if there is one'
    )
    compute_args.add_argument(
        '--batch-size',
        type=int,
        metavar='N',
        help='for training, the total over all ranks; otherwise, for each rank',
    )
    compute_args.add_argument(
        '--launcher',
        choices=LAUNCHERS,
        help="default: detected; 'none' runs each srun task as a separate run",
    )
    size_args = Parser(add_help=False)
    add = size_args.add_argument
    add('--epochs', type=float, metavar='N', help='run length; schedules scale to it')
    add(
        '--lr',
        type=float,
        metavar='F',
        help="learning rate at the config's base batch size, from which it is scaled",
    )
    train_args = Parser(add_help=False, parents=[size_args])
    add = train_args.add_argument
    add('--work-dir', metavar='DIR', help='folder for checkpoints, logs and models')
    add(
        '--resume',
        action='store_const',
        const=True,
        help="continue the work dir's run, if any. `--resume auto` means the same, and "
        '`train` also takes `--resume FILE.pth`',
    )
    branch_args = Parser(add_help=False)
    branch_args.add_argument(
        '--branch', help="'online' or 'teacher' (default: the one the method evaluates)"
    )

    parser = Parser(prog='selfsup', description=selfsup.__doc__)
    parser.add_argument('--version', action='version', version=selfsup.__version__)
    commands = parser.add_subparsers(required=True, metavar='VERB')
    add = _add_run(commands, [compute_args, train_args], 'train', 'pretrain an encoder')
    add(RESUME_FILE, dest='resume', help=argparse.SUPPRESS)
    _add_test(commands, [compute_args])
    _add_check(commands, [compute_args, size_args])
    _add_pack(commands)
    _add_config(commands)
    _add_embed(commands, [compute_args, branch_args])
    _add_eval(commands, [compute_args, branch_args, train_args])
    _add_transfer(commands, [compute_args, branch_args, train_args])
    _add_convert(commands, [config_args, branch_args])
    _add_predict(commands, [compute_args])
    _add_report(commands, [compute_args, branch_args])
    _add_duplicates(commands, [compute_args, branch_args])
    return parser
