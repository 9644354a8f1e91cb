"""Changes an input size that the file fixes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from circlepass.errors import UsageError
from circlepass.ir import UNKNOWN, Graph, Model, Shape, TensorType, Value
from circlepass.ir.copy import Copier, copy_model
from circlepass.passes.fuse.dilation import fuse_dilation
from circlepass.passes.recurrent.contract import from_composite, is_layer, to_composite
from circlepass.passes.recurrent.fuse import fuse_bidirectional_gru, fuse_gru, fuse_lstm, fuse_rnn
from circlepass.passes.recurrent.schedule import lean
from circlepass.rewrite import Context, Declined, require
from circlepass.rewrite.driver import run_group
from circlepass.surgery.liveness import state_of
from circlepass.surgery.names import listed, title
from circlepass.surgery.resize.checks import RowByRow
from circlepass.surgery.resize.constants import open_sizes
from circlepass.surgery.resize.rows import Batch
from circlepass.surgery.shapes import (
    MAX_WARNINGS,
    InputShapes,
    Wanted,
    entry_graphs,
    named_shapes,
    pin_shapes,
)
from circlepass.validate.compare import CompareSettings, compare_models
from circlepass.validate.verdict import Comparison

RESIZE = "resize"  # the name under which the summary counts it
AT_ANOTHER_SIZE = (
    "with open sizes it equals the original at the old size, and at the new size the result "
    "equals that"
)


@dataclass
class Resizing:
    """What `--input-shape` and `--batch` ask of the inputs."""

    shapes: Wanted  # without the rows below
    rows: dict[Value, int] = field(default_factory=dict)  # a fixed batch, and what it becomes

    @staticmethod
    def asked(ctx: Context, input_shapes: InputShapes, batch: int | None) -> Resizing:
        asked = Resizing(named_shapes(ctx.model, input_shapes))
        for value, shape in asked.shapes.items():
            if value.shape[:1] == (1,) and len(shape) > 1 and shape[0] > 1:
                asked.rows[value], asked.shapes[value] = shape[0], (1, *shape[1:])
        if batch is not None:
            batched = [v for graph in entry_graphs(ctx.model) for v in _having_batch(graph, batch)]
            for value in batched:
                asked._set_batch(value, batch)
            firsts = {asked.rows.get(value, asked.shapes[value][0]) for value in batched}
            if batched and batch not in firsts:
                ctx.warn(f"the batch is not {batch}: --input-shape gives another; write -1 there")
            if not batched:
                ctx.warn(f"the batch is not {batch}: the inputs have no first dimension in common")
        return asked

    @property
    def changes(self) -> Wanted:
        """The shapes that differ from the file's in a size that it fixes."""
        pairs = self.shapes.items()
        return {v: shape for v, shape in pairs if not v.type.admits_shape(v.type.with_shape(shape))}

    def _set_batch(self, value: Value, batch: int) -> None:
        first, *rest = self.shapes.get(value, value.shape)
        if value in self.shapes and first != UNKNOWN:  # --input-shape is the more particular
            return
        is_fixed = value.shape[0] not in (UNKNOWN, batch)
        self.rows.update({value: batch} if is_fixed else {})
        self.shapes[value] = (value.shape[0] if is_fixed else batch, *rest)


def _having_batch(graph: Graph, batch: int) -> list[Value]:
    """Open first dimensions, or else those of the wanted size or of 1, or one that all share."""
    for first in (UNKNOWN, batch, 1):
        if found := [value for value in graph.inputs if value.shape[:1] == (first,)]:
            return found
    firsts = {value.shape[0] for value in graph.inputs if value.shape}
    has_rows = len(firsts) == 1 and any(value.type.rank > 1 for value in graph.inputs)
    return [value for value in graph.inputs if value.shape] if has_rows else []


def change_fixed_sizes(ctx: Context, asked: Resizing) -> None:
    """Afterwards the inputs can be pinned to `asked.shapes`, and then given their rows."""
    if asked.changes or asked.rows:
        _fuse_what_counts_sizes(ctx, has_steps=bool(asked.changes))
    if asked.changes:
        _change_sizes(ctx, asked.shapes, asked.changes)
    for graph in entry_graphs(ctx.model):
        if inputs := [v for v in graph.inputs if v in asked.rows and v.shape[0] > 1]:
            _change_batch(ctx, graph, inputs, asked)


def _fuse_what_counts_sizes(ctx: Context, has_steps: bool) -> None:
    """A loop counts its steps, and SPACE_TO_BATCH_ND pads to a size. Their fused forms do not."""
    held = {node.op for node in ctx.model.nodes()}
    layers = [fuse_bidirectional_gru, fuse_gru, fuse_rnn, fuse_lstm] * (
        has_steps or "WHILE" in held
    )
    run_group([fuse_dilation] * ("SPACE_TO_BATCH_ND" in held) + layers, ctx)


def _change_sizes(ctx: Context, shapes: Wanted, changes: Wanted) -> None:
    model, opened, old = ctx.model, [], {value: value.shape for value in changes}
    with _surgery(ctx, f"cannot take {listed(str(list(shape)) for shape in changes.values())}"):
        for graph in entry_graphs(model):
            if not changes.keys().isdisjoint(graph.inputs):
                for value in (value for value in graph.inputs if value in shapes):
                    graph.retype(value, _pinned_where_open(value, shapes[value]))
                opened.append(open_sizes(graph, {v: _filled(v, shapes) for v in graph.inputs}))
        at_old_size = _to_run(model, old)
        for each in opened:
            each.finish()
    doubts = [doubt for each in opened for doubt in each.doubts]
    for doubt in doubts[:MAX_WARNINGS]:
        ctx.warn(f"check {doubt}")
    if len(doubts) > MAX_WARNINGS:
        ctx.warn(f"{len(doubts) - MAX_WARNINGS} more operators hold a number that may be a size")
    ctx.expect.reference = _to_run(model, {})
    ctx.expect.premise = partial(_equals, at_old_size)
    ctx.expect.remarks += [AT_ANOTHER_SIZE, *["some numbers were a guess"] * bool(doubts)]
    ctx.expect.is_guessed = bool(doubts)


def _to_run(model: Model, shapes: Wanted) -> Model:
    """A copy. XNNPACK alone has MediaPipe's operators, and takes none behind a computed size."""
    copier = Copier()
    copy = copy_model(model, copier)
    if any(node.op == "CUSTOM" for node in model.nodes()):
        pin_shapes(Context(copy), {copier.value(value): shape for value, shape in shapes.items()})
    return copy


def _equals(opened: Model, original: Model, settings: CompareSettings) -> Comparison:
    return compare_models(original, opened, settings)


def _pinned_where_open(value: Value, shape: Shape) -> TensorType:
    dims = (want if have == UNKNOWN else have for have, want in zip(value.shape, shape))
    return value.type.with_shape(dims if value.type.ranked else shape)


def _filled(value: Value, shapes: Wanted) -> Shape:
    pairs = zip(value.shape, shapes.get(value, value.shape))
    return tuple(have if want == UNKNOWN else want for have, want in pairs)


def _change_batch(ctx: Context, graph: Graph, inputs: list[Value], asked: Resizing) -> None:
    """A batch of several rows shows in every shape, so it is a size like any other."""
    old, rows = inputs[0].shape[0], asked.rows[inputs[0]]
    wanted = {value: (rows, *value.shape[1:]) for value in inputs}
    for value in inputs:
        del asked.rows[value]
    if rows == 1 and (problem := _why_no_batch(graph, wanted)):  # that is how sizes are pinned
        ctx.warn(f"the batch stays {old}: {problem}")
        return
    with _surgery(ctx, f"cannot take a batch of {rows}"):
        outputs = _with_open_batch(graph, wanted)
    asked.shapes |= {value: (rows, *asked.shapes[value][1:]) for value in inputs}
    _expect_rows(ctx, graph, inputs, outputs, old, rows)


def _with_open_batch(graph: Graph, wanted: Wanted) -> list[Value]:
    """Returns the outputs that have rows."""
    for node in graph.nodes:
        require(not state_of([node]), f"{node}: it keeps state, which has a row for each")
    sizes = open_sizes(graph, wanted, is_batch=True)
    for value in graph.outputs:
        is_first = [size.axis for size in sizes.changed(value)] in ([], [0])
        require(is_first, f"{value.producer}: the batch is not the first axis of {title(value)}")
    sizes.finish()
    return [value for value in graph.outputs if sizes.changed(value)]


def _why_no_batch(graph: Graph, wanted: Wanted) -> str:
    copier = Copier()
    try:
        _with_open_batch(copier.graph(graph), {copier.value(v): s for v, s in wanted.items()})
    except Declined as declined:
        return str(declined)
    return ""


def add_rows(ctx: Context, asked: Resizing) -> None:
    """For the inputs whose batch is 1. The other sizes are pinned by now, and shapes folded."""
    for graph in entry_graphs(ctx.model):
        if inputs := [value for value in graph.inputs if value in asked.rows]:
            rows, *others = {asked.rows[value] for value in inputs}
            with _surgery(ctx, f"cannot take a batch of {rows}"):
                require(not others, "its inputs are given different batches")
                batch = Batch(graph, inputs, rows)
                outputs = batch.finish()
            _expect_rows(ctx, graph, inputs, outputs, 1, rows)
            if batch.repeated:
                ctx.warn(f"these operators run once for each row: {listed(batch.repeated)}")


def make_layers_lean(ctx: Context) -> None:
    """Resizing leaves the recurrent layers that it fused in their fastest form."""
    ctx.pass_name = RESIZE
    for node in [node for node in ctx.model.nodes() if node.stored is None and is_layer(node)]:
        with ctx.attempt(node):
            ctx.replace(node, dict(zip(node.outputs, to_composite(from_composite(node), lean))))


def _expect_rows(
    ctx: Context, graph: Graph, inputs: list[Value], outputs: list[Value], old: int, rows: int
) -> None:
    places = [
        frozenset(at for at, value in enumerate(side) if value in chosen)
        for side, chosen in ((graph.inputs, inputs), (graph.outputs, outputs))
    ]
    ctx.expect.adapters.append(RowByRow(ctx.model.entries.index(graph), old, rows, *places))
    ctx.expect.remarks.append("row by row")


@contextmanager
def _surgery(ctx: Context, failure: str) -> Iterator[None]:
    ctx.pass_name = RESIZE
    try:
        with ctx.edit.unrestricted():
            yield
    except Declined as declined:
        raise UsageError(f"{ctx.model.label}: it {failure}: {declined}") from None
    ctx.applied[RESIZE] += 1
    ctx.expect.fixed_sizes = True
