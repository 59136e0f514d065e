"""Score an official checkpoint on your ImageNet, beside its paper's figure.

    python tools/benchmarks/official.py simsiam CHECKPOINT --imagenet FOLDER

The folder has train/ and val/, each with a folder for each class. For several GPUs,
start it with torchrun. Repeat the command to continue a probe that was cut off.
"""

import argparse
import os
from pathlib import Path

import selfsup

# A release's method, and its paper's top-1: of a linear probe, or by images per class.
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
_IMAGENET = (1_281_167, 50_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('release', choices=RELEASES)
    add('checkpoint')
    add('--imagenet', type=Path, required=True)
    add('--epochs', type=float, help="a shorter probe than the paper's")
    args = parser.parse_args()
    recipe, theirs = RELEASES[args.release]
    job = dict(
        data=args.imagenet / 'train', val_data=args.imagenet / 'val', recipe=recipe
    )
    if isinstance(theirs, dict):
        shots = [int(amount) if amount.isdigit() else amount for amount in theirs]
        result = selfsup.evaluate(
            'lowshot', args.checkpoint, **job, cfg_options=dict(shots=shots)
        )
        rows = [
            (f'low-shot, {n}', result['shots'][n]['top1'], theirs[n]) for n in theirs
        ]
    else:
        result = selfsup.evaluate(
            'linear', args.checkpoint, **job, epochs=args.epochs, resume=True
        )
        rows = [('linear probe', result['top1'], theirs)]
    if os.environ.get('RANK', '0') != '0':
        return
    print(f'\n{args.release:16}{"ours":>6}{"paper":>7}')
    for name, ours, papers in rows:
        print(f'{name:16}{ours:6.1f}{papers:7.1f}')
    sizes = (result['data']['images'], result['val_data']['images'])
    if sizes != _IMAGENET or args.epochs:
        print(
            "The images or the epochs are not the paper's, so the two do not compare."
        )


if __name__ == '__main__':
    try:
        main()
    except selfsup.UserError as mistake:
        raise SystemExit(f'selfsup: error: {mistake}') from mistake
