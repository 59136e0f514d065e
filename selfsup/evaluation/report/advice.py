"""Which encoder a report recommends, and the command to run next."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from selfsup.engine.outlook import Outlook
from selfsup.evaluation.report.entry import Entry
from selfsup.sizes import Size, as_pair, format_size

# An encoder wins on speed if it is this many times as fast as the most accurate one,
# not clearly worse, and at most this many points behind.
_MUCH_FASTER, _MAX_POINTS_BEHIND = 1.5, 1.0
_MIN_PUBLIC_SIZE = 98  # 7×7 patches


@dataclass(frozen=True)
class Commands:
    """Builds shell commands for the data and the image size of a report.

    Attributes:
        images: The arguments that give the images to pretrain on.
        labelled: Those that give the labelled training and test images.
        branches: The `--branch` of each run for which the user chose one.
    """

    images: Sequence[str]
    labelled: Sequence[str]
    image_size: Size
    branches: Mapping[str, str]

    def classifier(self, weights: str) -> str:
        """Return the command that trains and scores a linear classifier."""
        sets = [*self.labelled, '--work-dir', 'model']
        if weights in self.branches:
            sets += ['--branch', self.branches[weights]]
        return self._join('eval', 'logistic', weights, *sets)

    def adapt(self, weights: str) -> str:
        """Return the command that adapts `weights` to the images."""
        return self._train('simclr/adapt', '--init', weights)

    def adapt_public_weights(self) -> str:
        """Return the command that adapts DINOv2, at a size that it can work with."""
        size = max(self.image_size, _MIN_PUBLIC_SIZE, key=lambda x: min(as_pair(x)))
        return replace(self, image_size=size).adapt('hf:facebook/dinov2-small')

    def distill(self, student: str, teacher: str) -> str:
        """Return the command that teaches `student` the features of `teacher`."""
        return self._train('distill/adapt', '--init', student, '--teacher', teacher)

    def report(self, weights: Sequence[str]) -> str:
        """Return the command that repeats a report with labels."""
        return self._join('report', *weights, '--data', 'LABELLED')

    def _train(self, *arguments: str) -> str:
        return self._join('train', *arguments, *self.images)

    def _join(self, *arguments: str) -> str:
        size = format_size(self.image_size)
        return shlex.join(['selfsup', *arguments, '--image-size', size])


def recommend(entries: Sequence[Entry], level: int) -> tuple[Entry, str]:
    """Return the entry to use, and a sentence that says why.

    Args:
        entries: The candidates. Of equally accurate ones, the last is preferred.
        level: The index of the number of labels that decides.
    """
    fair = [each for each in entries if not each.picked] or entries
    best = max(reversed(fair), key=lambda each: each.scores[level].mean())
    if not (others := [each for each in fair if each is not best]):
        return best, f'Use {best.name}.'
    for other in sorted(others, key=lambda each: -each.speed):
        gain, error = best.gain_over(other, level)
        ratio = other.speed / best.speed
        if ratio >= _MUCH_FASTER and gain <= min(error, _MAX_POINTS_BEHIND):
            return other, (
                f'Use {other.name}: it is {ratio:.1f} times as fast as {best.name}, '
                f'and about as accurate ({-gain:+.1f} ± {error:.1f} points).'
            )
    second = max(others, key=lambda each: each.scores[level].mean())
    gain, error = best.gain_over(second, level)
    how = 'more accurate than' if gain > error else 'at least as accurate here as'
    return best, (
        f'Use {best.name}: it is {how} {second.name} '
        f'({gain:+.1f} ± {error:.1f} points).'
    )


def next_steps(
    chosen: Entry, entries: Sequence[Entry], outlook: Outlook | None, commands: Commands
) -> list[tuple[str, str]]:
    """Return (purpose, command) pairs, the most useful one first.

    Args:
        outlook: That of `chosen`, if it has not been adapted to the images.
    """
    assert chosen.weights is not None
    steps = [('To train a classifier', commands.classifier(chosen.weights))]
    if outlook and outlook.safe_fraction:
        steps.insert(0, ('To adapt it to your images', commands.adapt(chosen.weights)))
    fastest = max(entries, key=lambda each: each.speed)
    if fastest.weights and fastest.speed >= _MUCH_FASTER * chosen.speed:
        command = commands.distill(fastest.weights, chosen.weights)
        steps.append((f'To teach the faster {fastest.name}', command))
    return steps
