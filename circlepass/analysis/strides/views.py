"""A chain of views as nested loops over its source.

RESHAPE regroups the loops, TRANSPOSE reorders them, a reduction drops some and a broadcast adds
some of stride 0. So two values line up exactly if their loops are equal, where equal sizes alone
would let a row's statistic pass for a column's.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple

from circlepass.ir.dims import Dim, Dims, is_open, product

Run = tuple[Dim, Dim]  # a count of elements, and the distance between them in the source
Runs = tuple[Run, ...]  # outermost first
Axes = tuple[Runs, ...]  # the runs of each axis; none for an axis of size 1


class View(NamedTuple):
    """A rearrangement: runs over the source that fill `shape`."""

    source: Dims
    runs: Runs
    shape: Dims

    @staticmethod
    def of(shape: Dims) -> View:
        return View(shape, joined([(product(shape), 1)]), shape)

    @staticmethod
    def along(source: Dims, axes: Sequence[Runs]) -> View:
        return View(source, joined(*axes), tuple(map(length, axes)))

    @property
    def keeps_order(self) -> bool:
        return len(self.runs) <= 1

    def axes(self) -> Axes | None:
        """None if an axis does not consist of whole runs."""
        pending = list(reversed(self.runs))
        axes = []
        for dim in self.shape:
            runs = []
            while dim != 1:
                count, stride = pending.pop()
                if count != dim and count % dim == 0:
                    pending.append((count // dim, stride))
                    count, stride = dim, stride * (count // dim)
                elif dim % count:
                    return None
                runs.append((count, stride))
                dim //= count
            axes.append(tuple(runs))
        return tuple(axes)

    def reshaped(self, shape: Dims) -> View:
        return View(self.source, self.runs, shape)

    def transposed(self, order: Sequence[int]) -> View | None:
        axes = self.axes()
        return None if axes is None else View.along(self.source, [axes[axis] for axis in order])

    def as_transpose(self) -> tuple[Dims, tuple[int, ...]]:
        """The shape of least rank, and the permutation of it, that give this order."""
        stored = _as_stored(self.runs)
        return tuple(count for count, _ in stored), tuple(map(stored.index, self.runs))

    def then(self, other: View) -> View | None:
        shape, order = other.as_transpose()
        view = self if other.keeps_order else self.reshaped(shape).transposed(order)
        return view and view.reshaped(other.shape)

    def inverse(self) -> View:
        places = map(self.runs.index, _as_stored(self.runs))
        runs = joined((self.runs[place][0], length(self.runs[place + 1 :])) for place in places)
        return View(self.shape, runs, self.source)


def length(runs: Runs) -> Dim:
    return product([count for count, _ in runs])


def joined(*axes: Iterable[Run]) -> Runs:
    """The same walk in the fewest runs."""
    result: list[Run] = []
    for count, stride in chain(*axes):
        if count != 1:
            outer = result.pop()[0] if result and result[-1][1] == count * stride else 1
            result.append((outer * count, stride))
    return tuple(result)


def _as_stored(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run[1], reverse=True)


def covered(*axes: Runs) -> Runs:
    """The part of the source that the axes run over, in whatever order."""
    return joined(_as_stored(chain(*axes)))


def axes_over(axes: Axes, part: Runs) -> tuple[int, ...] | None:
    """The axes that run over exactly this part of the source, if it is made of whole axes."""

    def is_inside(run: Run) -> bool:
        return any(step <= run[1] and product(run) <= count * step for count, step in part)

    found = tuple(axis for axis, runs in enumerate(axes) if runs and all(map(is_inside, runs)))
    return found if covered(*(axes[axis] for axis in found)) == part else None


def repeating(shape: Dims) -> Axes:
    """The axes of a tensor that does not come from the source, such as a constant."""
    return tuple(joined([(dim, 0)]) for dim in shape)


def broadcast(first: Axes, second: Axes) -> Axes | None:
    """None unless they line up. An open axis stays open: see `stretched_axes`."""
    if first == second:
        return first
    axes: list[Runs] = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=()):
        if not (_gives_way(a, b) or _gives_way(b, a)):
            return None
        axes.insert(0, b if _gives_way(a, b) else a)
    runs = _as_stored(run for run in chain(*axes) if run[1])
    is_apart = all(outer[1] % product(inner) == 0 for outer, inner in pairwise(runs))
    return tuple(axes) if is_apart else None


def _gives_way(runs: Runs, other: Runs) -> bool:
    is_repeated = runs == ((length(runs), 0),)
    return runs in ((), other) or (is_repeated and _fits(length(runs), length(other)))


def _fits(size: Dim, other: Dim) -> bool:
    return size == other or (is_open(other) and not is_open(size))


def stretched_axes(first: Axes, second: Axes) -> set[int]:
    """From the end, where a known size meets an open one. If that is 1, it grows to the known."""
    pairs = enumerate(zip(reversed(first), reversed(second)), 1)
    return {-back for back, (a, b) in pairs if a and b and length(a) != length(b)}
