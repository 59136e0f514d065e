"""Evaluate an official checkpoint on your ImageNet, and compare with its paper.

    python tools/benchmarks/official.py simsiam CHECKPOINT --imagenet FOLDER

FOLDER must contain train/ and val/, each with one subfolder per class. For several
GPUs, start it with torchrun. Repeat the command to resume an interrupted linear probe.
"""

import argparse
import os
from pathlib import Path

import selfsup

# For each release: its method and its paper's top-1. A number is a linear probe result,
# and a dict holds low-shot results by images per class.
RELEASES = {
    'byol': ('byol', 74.3),
    'byol-r200x2': ('byol', 79.6),
    'simsiam': ('simsiam', 68.1),
    'pic-200e': ('pic', 68.6),
    'pic-400e': ('pic', 70.3),
    'msn-s16': ('msn', {'1': 47.1, '2': 55.8, '5': 62.8, '1%': 67.2}),
    'msn-b16': ('msn', {'1': 49.8, '2': 58.9, '5': 65.5, '1%': 69.5}),
    'msn-b8': ('msn', {'1': 55.1, '2': 64.9, '5': 71.6}),
    'msn-b4': ('msn', {'1': 54.3, '2': 64.6, '5': 72.4, '1%': 75.7}),
    'msn-l16': ('msn', {'1%': 70.1}),
    'msn-l7': ('msn', {'1': 57.1, '2': 66.4, '5': 72.1, '1%': 75.1}),
}
_IMAGENET_SIZES = (1_281_167, 50_000)


def main() -> None:
    """Print the measured top-1 next to the paper's."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('release', choices=RELEASES)
    add('checkpoint')
    add('--imagenet', type=Path, required=True)
    add('--epochs', type=float, help="a shorter probe than the paper's")
    args = parser.parse_args()
    recipe, published = RELEASES[args.release]
    job = dict(
        data=args.imagenet / 'train', val_data=args.imagenet / 'val', recipe=recipe
    )
    if isinstance(published, dict):
        shots = [int(amount) if amount.isdigit() else amount for amount in published]
        result = selfsup.evaluate(
            'lowshot', args.checkpoint, **job, cfg_options=dict(shots=shots)
        )
        rows = [
            (f'low-shot, {n}', result['shots'][n]['top1'], published[n])
            for n in published
        ]
    else:
        result = selfsup.evaluate(
            'linear', args.checkpoint, **job, epochs=args.epochs, resume=True
        )
        rows = [('linear probe', result['top1'], published)]
    if os.environ.get('RANK', '0') != '0':
        return
    print(f'\n{args.release:16}{"ours":>6}{"paper":>7}')
    for name, ours, paper in rows:
        print(f'{name:16}{ours:6.1f}{paper:7.1f}')
    sizes = (result['data']['images'], result['val_data']['images'])
    if sizes != _IMAGENET_SIZES or args.epochs:
        print(
            "The images or epochs differ from the paper's, so do not compare the two."
        )


if __name__ == '__main__':
    try:
        main()
    except selfsup.UserError as error:
        raise SystemExit(f'selfsup: error: {error}') from error
