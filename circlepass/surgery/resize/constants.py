"""For each operator, which of its constants follow from a size that changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction

import numpy as np

from circlepass.ir import UNKNOWN, Graph, Node, Shape, Value
from circlepass.ir.walk import reachable
from circlepass.ops.constants import is_computed_from_constants, real_values, uniform_value
from circlepass.ops.indexing import reduced_axes
from circlepass.ops.infer import infer_node
from circlepass.ops.quantization import packed
from circlepass.ops.table import (
    BROADCASTING,
    CONVERSIONS,
    CONVOLUTIONS,
    JOINS,
    KEEP_SHAPE,
    LAYOUT,
    PADS,
    POOLS,
    PRODUCTS,
    REDUCTIONS,
    RESIZES,
    UNARY,
)
from circlepass.ops.windows import windows_of
from circlepass.passes.recurrent.contract import from_composite, is_layer, to_composite
from circlepass.rewrite import Declined, Operand, known, op, require
from circlepass.rewrite.commit import commit
from circlepass.surgery.resize.opening import Opening
from circlepass.surgery.resize.pools import open_pool
from circlepass.surgery.resize.sizes import Parts, Size, new_size, old_size, product_term, regrouped
from circlepass.surgery.resize.slices import SLICE_RULES
from circlepass.surgery.resize.suspects import check_suspects, is_preprocessing

WEIGHTS = "its weights depend on the size"
_MEAN = "{} may turn it into a mean of the old size"
TABLE = "a table that it reads depends on the size"


def open_sizes(graph: Graph, wanted: Mapping[Value, Shape], is_batch: bool = False) -> Opening:
    """Raises Declined, with the operator's name, and then leaves the graph broken."""
    sizes, nodes = Opening(graph, wanted), graph.nodes
    for node in (node for node in nodes if node.graph is not None):
        with _blamed(node):
            _open(sizes, _with_shape_operand(graph, node), is_batch)
    for node in (node for node in nodes if node.graph is not None and not is_batch):
        with _blamed(node):
            check_suspects(sizes, node)
    sizes.retype(is_open=True)
    return sizes


@contextmanager
def _blamed(node: Node) -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        raise Declined(f"{node}: {declined}") from None


def _with_shape_operand(graph: Graph, node: Node) -> Node:
    """Old files give the shape of a RESHAPE as an option."""
    shape = node.optional_input(1)
    if node.op != "RESHAPE" or node.pinned or (shape and shape.type.rank == 1):
        return node
    term = op.RESHAPE(node.input(0), list(node.output.shape)).typed(node.output.type)
    return commit("", graph, node, {node.output: term}).added[0]


def _open(sizes: Opening, node: Node, is_batch: bool) -> None:
    sizes.enter(node)
    changed = [value for value in node.operands if sizes.changed(value)]
    if changed or (node.op in _SPREADING and not is_batch):
        require(not node.pinned, "the file says more about it than circlepass understands")
        _RULES.get(node.op, _unknown)(sizes, node)
    sizes.leave(node)
    if is_batch and changed and node.op not in ("SHAPE", "RANK"):
        growth = {sizes.new(v).size / sizes.old(v).size for v in (*changed, *node.outputs)}
        require(len(growth) == 1, "it mixes the rows of the first axis")


def _unknown(sizes: Opening, node: Node) -> None:
    if is_layer(node):
        require(sizes.old(node.input(0)).shape[-1] == sizes.new(node.input(0)).shape[-1], WEIGHTS)
        sizes.rebuild(node, lambda layer: to_composite(from_composite(layer)))
    elif node.subgraphs:
        raise Declined("circlepass does not resize the graphs that it calls")
    elif node.op != "CUSTOM" or infer_node(node) is None:
        raise Declined("circlepass cannot tell how it depends on the size")


def _any_size(sizes: Opening, node: Node) -> None:
    pass


def _reshape(sizes: Opening, node: Node) -> None:
    x, shape = node.operands
    given = sizes.numbers(shape)
    old, total = sizes.old(node.output).shape, sizes.new(x).size
    try:
        groups = regrouped(list(map(sizes.parts, sizes.sizes(x))), old)
    except Declined:
        # The exporter says which axis follows: by computing it, or by a -1 behind the batch.
        follows = given is not None and (-1 in given[1:] or (-1 in given and sizes.is_pinned))
        if given is None or (follows and total % -math.prod(given.tolist()) == 0):
            return
        raise
    for parts in groups:
        sizes.note_merged(parts)
    changing = [at for at, parts in enumerate(groups) if new_size(parts) != old[at]]
    if given is not None and all(given[at] == -1 for at in changing):
        return
    is_open = [dim == UNKNOWN and not sizes.is_pinned for dim in node.output.shape]
    entries = [
        product_term(parts) if new_size(parts) != dim else -1 if stays_open else dim
        for parts, dim, stays_open in zip(groups, old, is_open or [False] * len(old))
    ]
    require(entries.count(-1) <= 1, "several of its sizes are open; pin them with --input-shape")
    sizes.set_numbers(node, 1, entries)
    sizes.graph.set_options(node, {"new_shape": None})


def _sequence(sizes: Opening, node: Node) -> None:
    steps = 0 if node.options["time_major"] else 1
    require(all(size.axis == steps for size in sizes.changed(node.input(0))), WEIGHTS)


def _squeeze(sizes: Opening, node: Node) -> None:
    x, axes = node.input(0), node.options["squeeze_dims"]
    dropped = {axis % x.type.rank for axis in axes} if axes else None
    for size in sizes.changed(x):
        is_dropped = 1 in size[:2] if dropped is None else size.axis in dropped
        require(not is_dropped, f"it needs an axis of size 1, which becomes {size.new}")


def _fully_connected(sizes: Opening, node: Node) -> None:
    x, weights = node.operands[:2]
    require(not sizes.changed(node.optional_input(2)), WEIGHTS)
    depth = sizes.sizes(weights)[-1]
    if node.options["keep_num_dims"] and sizes.sizes(x)[-1][:2] == depth[:2]:
        return  # each of the other axes stays one of the result
    shape = (sizes.old(x).size // depth.old, depth.old)
    try:
        rows, row = regrouped(list(map(sizes.parts, sizes.sizes(x))), shape)
    except Declined:
        raise Declined(WEIGHTS) from None
    is_fixed = all(isinstance(part, int) for part in row)
    require(new_size(row) == depth.new and (is_fixed or depth.changes), WEIGHTS)
    sizes.note_merged(rows)


def _convolution(sizes: Opening, node: Node) -> None:
    _, *space, channels = sizes.sizes(node.input(0))
    require(not channels.changes and not sizes.changed(node.input(1)), WEIGHTS)
    for window, size in zip(windows_of(node), space):
        spans = node.options["padding"] == "VALID" and window.extent == size.old > 1
        require(not (spans and size.changes), f"{WEIGHTS}: its kernel covers the whole image")


def _resize(sizes: Opening, node: Node) -> None:
    given = sizes.numbers(node.input(1))
    if given is None:
        return
    pairs = list(zip(sizes.sizes(node.input(0))[1:3], given.tolist()))
    if not (is_preprocessing(node.input(0)) and _is_to_a_fixed_size(sizes, node, pairs)):
        sizes.set_numbers(node, 1, [_resized(sizes, node, *pair) for pair in pairs])


def _is_to_a_fixed_size(sizes: Opening, node: Node, pairs: list[tuple[Size, int]]) -> bool:
    """A model that resizes its input first of all mostly does so to the size it was trained at."""
    if not any(source.changes for source, _ in pairs):
        return False
    ratio, *others = {Fraction(old, source.old) for source, old in pairs}
    if not others and ratio > 1 and ratio.denominator == 1:
        sizes.doubt(node, f"it still enlarges {ratio} times, though its size may be meant to stay")
        return False
    is_share = not others and ratio < 1 and ratio.numerator == 1
    require(not is_share, f"its size could be fixed, or be {ratio} of the input's")
    sizes.doubt(node, f"it still resizes the input to {[old for _, old in pairs]}")
    return True


def _tile(sizes: Opening, node: Node) -> None:
    given, x = sizes.numbers(node.input(1)), sizes.sizes(node.input(0))
    if given is None or len(x) != 4 or any(size[:2] != (1, 1) for size in x[1:3]):
        return
    counts = given.tolist()
    for size in (size for size in x[1:3] if counts[size.axis] > 1):
        counts[size.axis] = _resized(sizes, node, size, counts[size.axis])
    sizes.set_numbers(node, 1, counts)


def _resized(sizes: Opening, node: Node, source: Size, old: int) -> Operand:
    """The size of an earlier image, as a decoder meets its encoder's. Else the same ratio."""
    alike = sizes.images(source.axis, old)
    if len(alike) == 1:
        return alike[0].term if alike[0].changes else old
    if not source.changes:
        require(not alike, f"several images had the size {old}, and it could follow either")
        return old
    if old % source.old == 0:
        return source.term * (old // source.old)
    if node.options["align_corners"] and source.old > 1 and (old - 1) % (source.old - 1) == 0:
        return (source.term - 1) * ((old - 1) // (source.old - 1)) + 1
    ratio, rest = divmod(source.old, old)
    require(not rest and source.new % ratio == 0, f"nothing shows what its size {old} follows from")
    return op.FLOOR_DIV(source.term, ratio)


def _transposed_convolution(sizes: Opening, node: Node) -> None:
    batch, *space, channels = sizes.sizes(node.input(2))
    require(not channels.changes and not sizes.changed(node.input(1)), WEIGHTS)
    shape = sizes.old(node.output).shape
    follows = batch.changes or (not sizes.is_pinned and node.output.shape[:1] == (UNKNOWN,))
    entries = [batch.term if follows else shape[0]]
    for window, size, old in zip(windows_of(node), space, shape[1:3]):
        alike = [
            each.term
            for each in sizes.images(size.axis, old)
            if window.places(each.new, node.options["padding"]) == size.new
        ]
        usual = size.term * window.stride + (old - size.old * window.stride)
        entries.append(old if not size.changes else alike[0] if len(alike) == 1 else usual)
    sizes.set_numbers(node, 0, [*entries, shape[3]])


def _broadcast(sizes: Opening, node: Node) -> None:
    """Axes that were equal must stay so: one that becomes 1 would be broadcast without a word."""
    for position, value in enumerate(node.operands):
        for other in (each for each in node.operands if each is not value):
            for own, theirs in zip(sizes.sizes(value)[::-1], sizes.sizes(other)[::-1]):
                if own.old == theirs.old > 1 and own.new != theirs.new and not own.changes:
                    sizes.set_operand(node, position, _one_along(node, position, own.axis))
                elif own.old == theirs.old > 1:
                    fits = own.new == theirs.new or not theirs.changes
                    require(fits, f"sizes of {own.old} become {own.new} and {theirs.new}")


def _one_along(node: Node, position: int, axis: int) -> Value:
    """A constant that only repeats itself along the axis can be broadcast."""
    value = node.input(position)
    require(is_computed_from_constants(value), "it meets a size that stays, as of another input")
    require(node.op in BROADCASTING and not value.type.has_many_scales, TABLE)
    array = known(value.array if value.is_constant else real_values(value), TABLE)
    first = array.take([0], axis)
    require((array == first).all(), TABLE)
    return packed(first, value.type.quant)


def _reduction(sizes: Opening, node: Node) -> None:
    """Exporters write a mean as a sum and a factor, and fold that factor into what follows."""
    axes = known(reduced_axes(node), "its axes are computed")
    reduced = [size for size in sizes.sizes(node.input(0)) if size.axis in axes]
    if node.op not in ("SUM", "MEAN") or not any(size.changes for size in reduced):
        return
    parts = tuple(size if size.changes else size.old for size in reduced)
    is_sum = node.op == "SUM"
    for scaler, position in list(_scalers(node)):
        if not _follow_count(sizes, scaler, position, parts, is_sum):
            is_before = scaler.output is node.input(0)
            require(is_before or not is_sum, _MEAN.format(scaler))


def _matrix_product(sizes: Opening, node: Node) -> None:
    """A Gram matrix, or a covariance, is a sum over the image and a factor."""
    depth = sizes.sizes(node.input(0))[-2 if node.options["adj_x"] else -1]
    for scaler, position in list(_scalers(node)) if depth.changes else ():
        number = uniform_value(scaler.input(position))
        if number and scaler.op not in PRODUCTS and scaler.output is not node.input(0):
            share = max(abs(number), 1 / abs(number)) / depth.old
            is_multiple = depth.old > 1 and math.isclose(share, round(share), rel_tol=1e-4)
            follows = _follow_count(sizes, scaler, position, (depth,), is_sum=True)
            require(follows or not is_multiple, _MEAN.format(scaler))


def _follow_count(sizes: Opening, scaler: Node, position: int, count: Parts, is_sum: bool) -> bool:
    """Whether the factor is that of a mean or a variance. It then becomes a formula."""
    formula = _formula_for(uniform_value(scaler.input(position)), old_size(count), is_sum)
    if formula:
        require(scaler.output.type.dtype == "FLOAT32", _MEAN.format(scaler))
        number = op.CAST(product_term(count), out_data_type="FLOAT32")
        sizes.set_operand(scaler, position, formula(number))
    return formula is not None


def _scalers(node: Node) -> Iterator[tuple[Node, int]]:
    """The constant factors right before a reduction, and after it."""

    def views(value: Value) -> Iterator[Value]:
        return (user.output for user in value.users if user.op in LAYOUT | CONVERSIONS)

    after = [user for value in reachable([node.output], views) for user in value.users]
    for each in dict.fromkeys([*after, *filter(None, [node.input(0).made_by("MUL", "DIV")])]):
        if each.op in ("MUL", "DIV") or (each.op in PRODUCTS and each in after):
            yield from ((each, i) for i, v in enumerate(each.inputs) if real_values(v) is not None)


Formula = Callable[[Operand], Operand]  # of a count
_OF_A_MEAN: list[Formula] = [lambda n: n / (n - 1), lambda n: (n - 1) / n]
_OF_A_SUM: list[Formula] = [lambda n: 1 / n, lambda n: n, lambda n: 1 / (n - 1), lambda n: n - 1]


def _formula_for(number: float | None, count: int, is_sum: bool) -> Formula | None:
    """The factor of a mean or a variance that the number is, as a float32 or a float16."""
    for dtype in (np.float32, np.float16) if number and count > 1 else ():
        for formula in _OF_A_SUM if is_sum else _OF_A_MEAN:
            with np.errstate(over="ignore"):
                if dtype(formula(count)) == number != 1:
                    return formula
    return None


def _in_blocks(sizes: Opening, node: Node) -> None:
    is_padded = node.op == "SPACE_TO_BATCH_ND"
    block = sizes.numbers(node.input(1)) if is_padded else np.full(2, node.options["block_size"])
    margins = sizes.numbers(node.input(2)) if is_padded else np.zeros((2, 2), int)
    if block is not None and margins is not None:
        padded = margins.sum(1) + sizes.new(node.input(0)).shape[1 : 1 + len(block)]
        require(not (padded % block).any(), "its blocks do not divide the new size")


def _broadcast_to(sizes: Opening, node: Node) -> None:
    if (given := sizes.numbers(node.input(1))) is not None:
        entries, shift = given.tolist(), len(given) - node.input(0).type.rank
        for size in sizes.changed(node.input(0)):
            require(entries[size.axis + shift] == size.old, "it repeats an axis that changes")
            entries[size.axis + shift] = size.term
        sizes.set_numbers(node, 1, entries)


_SPREADING = RESIZES | {"TILE"}  # an image of 1x1 stays as it is, and is spread over one that grows
_ANY_SIZE = UNARY | CONVERSIONS | JOINS | PADS | (KEEP_SHAPE - {"ROPE", "ADD_N"})
_ANY_SIZE |= {"TRANSPOSE", "EXPAND_DIMS", "REVERSE_V2", "ARG_MAX", "ARG_MIN", "TOPK_V2"}
_ANY_SIZE |= {"SHAPE", "RANK", "ONE_HOT", "EMBEDDING_LOOKUP", "DEPTH_TO_SPACE"}
_ANY_SIZE |= {"BATCH_TO_SPACE_ND"}
_RULES: dict[str, Callable[[Opening, Node], None]] = {
    **dict.fromkeys(_ANY_SIZE, _any_size),
    **dict.fromkeys([*BROADCASTING, "SELECT", "ADD_N"], _broadcast),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(POOLS, open_pool),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(["SPACE_TO_DEPTH", "SPACE_TO_BATCH_ND"], _in_blocks),
    **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"], _sequence),
    **SLICE_RULES,
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transposed_convolution,
    "BROADCAST_TO": _broadcast_to,
    "BATCH_MATMUL": _matrix_product,
    "TILE": _tile,
}
