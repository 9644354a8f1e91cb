"""Which pools have a window that follows the size of the image."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.ops.table import CONVOLUTIONS
from circlepass.ops.windows import windows_of
from circlepass.rewrite import op, require
from circlepass.surgery.resize.opening import Opening

MAX_USUAL_WINDOW = 3  # of a pool that only halves an image
_OPTIONS = ("filter_height", "stride_h"), ("filter_width", "stride_w")


def open_pool(sizes: Opening, node: Node) -> None:
    """A pool over the whole image stays so, and one of a pyramid keeps its number of bins."""
    if _is_whole(sizes, node):
        if not _is_whole_by_chance(sizes, node):
            _keep_bins(sizes, node)
    elif _has_bins(sizes, node):
        others = (user for user in node.input(0).users if user.op == node.op)
        if any(_is_whole(sizes, other) for other in others):
            _keep_bins(sizes, node)
        elif all(count <= window for window, _, count in _axes(sizes, node)):
            sizes.doubt(node, "it keeps its window, though it may stand for a number of bins")


def _axes(sizes: Opening, node: Node) -> list[tuple[int, int, int]]:
    """For the height and the width: the window, the image, and the number of windows."""
    image, result = (sizes.old(value).shape[1:3] for value in (node.input(0), node.output))
    return list(zip((window.size for window in windows_of(node)), image, result))


def _is_whole(sizes: Opening, node: Node) -> bool:
    axes = [each for each in _axes(sizes, node) if each[0] > 1]
    return bool(axes) and all(window >= image and count == 1 for window, image, count in axes)


def _is_whole_by_chance(sizes: Opening, node: Node) -> bool:
    """A small image is covered by any pool. Its twins, or a kernel behind it, give that away."""
    counts = sizes.old(node.output).shape[1:3]
    twins = (
        each for each in sizes.graph.nodes if (each.op, each.options) == (node.op, node.options)
    )
    if any(sizes.old(each.output).shape[1:3] != counts for each in twins):
        return True
    windows = windows_of(node)
    readers = (user for user in node.output.users if user.op in CONVOLUTIONS)
    return max(window.size for window in windows) <= MAX_USUAL_WINDOW and any(
        own.size > 1 and theirs.size > 1
        for reader in readers
        for own, theirs in zip(windows, windows_of(reader))
    )


def _has_bins(sizes: Opening, node: Node) -> bool:
    """Large windows that tile the image, as exporters write an adaptive pool."""
    return all(
        window * count == image and each.stride == window > MAX_USUAL_WINDOW
        for each, (window, image, count) in zip(windows_of(node), _axes(sizes, node))
    )


def _keep_bins(sizes: Opening, node: Node) -> None:
    options, space = dict(node.options), sizes.sizes(node.input(0))[1:3]
    for size, (window, _, count), names in zip(space, _axes(sizes, node), _OPTIONS):
        if size.changes and window * count >= size.old and (window > 1 or count == 1):
            require(size.new % count == 0, f"its {count} bins do not divide {size.new}")
            options |= dict.fromkeys(names, size.new // count)
    if options != node.options:
        sizes.rebuild(node, lambda pool: [op(pool.op)(pool.input(0), **options)])
