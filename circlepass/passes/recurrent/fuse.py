"""The passes that turn a recurrent layer into one composite."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from circlepass.analysis.loops import list_operation
from circlepass.analysis.stated import as_stated
from circlepass.analysis.tracing.sequences import BATCH, FEATURES, TIME, UNIT
from circlepass.ir import Graph, Node, Value
from circlepass.passes.fold.shapes import refine_inside
from circlepass.passes.recurrent.chains import Chains
from circlepass.passes.recurrent.contract import to_composite
from circlepass.passes.recurrent.cropping import (
    crop_for_slices,
    fit_operands,
    fitted_operands,
    is_sliced_as_stated,
)
from circlepass.passes.recurrent.from_loop import likely_cell, sweep_of_loop
from circlepass.passes.recurrent.from_steps import sweep_of_steps
from circlepass.passes.recurrent.layer import STATES, Cell, Layer
from circlepass.passes.recurrent.outputs import Demand, Demands, demands
from circlepass.passes.recurrent.pairing import depends_on, grouped
from circlepass.passes.recurrent.schedule import lean, require_gain, require_leaner
from circlepass.passes.recurrent.sweep import STATE_AXES, Sweep, arranged, flipped
from circlepass.rewrite import Context, Declined, Operand, graph_pass, op, require

Emit = Callable[[Layer], Sequence[Operand]]
Attempt = Callable[[Node], AbstractContextManager[None]]


@graph_pass(aliases=["TfBidirectionGruFusion"])
def fuse_bidirectional_gru(graph: Graph, ctx: Context) -> None:
    """Fuse both directions of a GRU layer, and their merge, into one circlepass.gru composite.

    It takes loops and unrolled steps from any exporter. A GRU with one direction is left alone.
    """
    fuse_layers(graph, ctx, ["gru"], only_pairs=True)


@graph_pass()
def fuse_gru(graph: Graph, ctx: Context) -> None:
    """Fuse each GRU layer, in one direction or both, into one circlepass.gru composite."""
    fuse_layers(graph, ctx, ["gru"])


@graph_pass()
def fuse_rnn(graph: Graph, ctx: Context) -> None:
    """Fuse each simple RNN layer, in one direction or both, into one circlepass.rnn composite."""
    fuse_layers(graph, ctx, ["rnn"])


@graph_pass()
def fuse_lstm(graph: Graph, ctx: Context) -> None:
    """Fuse each LSTM layer, in one direction or both, into one circlepass.lstm composite."""
    fuse_layers(graph, ctx, ["lstm"])


def fuse_layers(
    graph: Graph,
    ctx: Context,
    cells: Sequence[Cell] = ("gru", "rnn", "lstm"),
    emit: Emit = to_composite,
    only_pairs: bool = False,
) -> None:
    """Replace each layer by what `emit` makes of it. Where that declines a pair, try each half."""
    if ctx.in_composite:
        return
    for cell in cells:
        attempt = partial(_attempt, ctx, cell, only_pairs)
        _fit_steps(graph, ctx, cell, attempt, only_pairs)
        if not only_pairs:
            _fit_loops(graph, ctx, cell, attempt)
        # The last layer goes first, so that the values that each one reads are still there.
        for sweeps, apart in grouped(graph, list(_sweeps(graph, ctx, cell, attempt)))[::-1]:
            with attempt(sweeps[0].root):
                require(apart or not only_pairs, "it has no opposite direction")
                _fuse(sweeps, ctx, emit)
                continue
            for sweep in () if only_pairs else apart[::-1]:
                with attempt(sweep.root):
                    _fuse([sweep], ctx, emit)


def _fit_loops(graph: Graph, ctx: Context, cell: Cell, attempt: Attempt) -> None:
    """Fit the operands of each loop that is a layer at the stated sizes.

    On a longer input the two directions of a layer read different steps, so they are then fused
    apart. A named pass leaves them to be fused together at the stated sizes.
    """
    loops = [node for node in graph.nodes if node.op == "WHILE" and fitted_operands(node)]
    if not loops:
        return
    sweeps = []
    with as_stated(graph.nodes):
        for node in loops:
            with attempt(node):
                sweeps.append(sweep_of_loop(node, cell))
        layers = [group.sweeps for group in grouped(graph, sweeps)]
    for sweep in (
        s for layer in layers if ctx.policy.inlines_composites or len(layer) == 1 for s in layer
    ):
        with attempt(sweep.root):
            fit_operands(sweep.root, ctx)
    if layers:
        refine_inside(graph, ctx)


def _fit_steps(graph: Graph, ctx: Context, cell: Cell, attempt: Attempt, only_pairs: bool) -> None:
    """Crop each sequence whose slices feed the unrolled steps of a layer at the stated sizes."""
    read = {node.input(0) for node in graph.nodes if node.op == "SLICE" and node.inputs}
    sequences = set(filter(is_sliced_as_stated, read))
    if not sequences:
        return
    wanted: dict[Value, Node] = {}
    with as_stated(graph.nodes):
        for sweeps, apart in grouped(graph, list(_sweeps(graph, ctx, cell, attempt))):
            if sweeps[0].x.value in sequences and (apart or not only_pairs):
                with attempt(sweeps[0].root):
                    _require_gain(sweeps, _layer(demands(sweeps)), ctx)
                    wanted[sweeps[0].x.value] = sweeps[0].root
    for x, root in wanted.items():
        with attempt(root):
            crop_for_slices(x, ctx)


@contextmanager
def _attempt(ctx: Context, cell: Cell, only_pairs: bool, node: Node) -> Iterator[None]:
    """The default pipeline tries every pass on a layer. Only the one for its cell says why not."""
    try:
        yield
    except Declined as declined:
        is_other = ctx.policy.is_quiet and (
            only_pairs or (node.op == "WHILE" and likely_cell(node) != cell)
        )
        if not is_other:
            ctx.decline(node, str(declined))


def _sweeps(graph: Graph, ctx: Context, cell: Cell, attempt: Attempt) -> Iterator[Sweep]:
    for node in graph.nodes:
        if node.op == "WHILE":
            with attempt(node):
                yield sweep_of_loop(node, cell)
        elif node.op.endswith(cell.upper()):
            ctx.decline(node, "it is one builtin operator already")
    if graph in ctx.model.entries:  # the step in a loop's body belongs to that loop
        chains = Chains(graph, cell)
        for chain in chains.longest():
            with attempt(chain[-1].node):
                yield sweep_of_steps(chain, chains.tracer)


def _fuse(sweeps: Sequence[Sweep], ctx: Context, emit: Emit) -> None:
    reads = [value for sweep in sweeps for value in sweep.reads]
    nodes = [*(value.producer for value in reads), *(n for sweep in sweeps for n in sweep.inside)]
    require(all(node is None or node.graph for node in nodes), "a neighbour was fused first")
    made = {step.value.producer for sweep in sweeps for step in sweep.steps}
    made.update(sweep.root for sweep in sweeps)
    require(not depends_on(reads, made), "its input depends on its own output")
    wanted = demands(sweeps)
    layer = _layer(wanted)
    _require_gain(sweeps, layer, ctx)
    if emit is to_composite and _stays_lean(sweeps, ctx):
        emit = partial(to_composite, form=lean)
    replacements = dict(_replacements(layer, wanted, list(emit(layer))))
    require(replacements, "nothing reads its results")
    erased: list[Node] = [node for sweep in sweeps for node in (sweep.root, *sweep.effects)]
    ctx.replace(sweeps[0].root, replacements, erased)


def _require_gain(sweeps: Sequence[Sweep], layer: Layer, ctx: Context) -> None:
    is_flex = any(list_operation(node) for sweep in sweeps for node in sweep.effects)
    if is_flex or not ctx.policy.needs_gain:  # the first gains in any case: it comes to run
        return
    if _stays_lean(sweeps, ctx):
        require_leaner(layer, sum(len(g) for sweep in sweeps for g in sweep.root.subgraphs))
    else:
        require_gain(layer, unrolled=sum(len(sweep.inside) for sweep in sweeps if sweep.steps))


def _stays_lean(sweeps: Sequence[Sweep], ctx: Context) -> bool:
    """Unrolled steps do not become a loop: they may be meant for a runtime that has none."""
    return ctx.policy.prefers.saves_memory and not sweeps[0].steps


def _axes(time_major: bool) -> str:
    return (TIME + BATCH if time_major else BATCH + TIME) + FEATURES


def _layer(wanted: Demands) -> Layer:
    first = wanted.directions[0].sweep
    time_major = first.x.axes.startswith((TIME, UNIT + BATCH))
    axes, mask = _axes(time_major), None
    if first.mask and (marks := first.mask.sequence):
        mask = flipped(
            arranged(marks.value, marks.axes, axes[:2]), axes, (marks.flip, first.x.flip)
        )
        mask = op.LOGICAL_NOT(mask) if first.mask.inverted else mask
    directions = []
    for position, demand in enumerate(wanted.directions):
        outputs = [wanted.merged.operands[position]] if wanted.merged else demand.outputs
        reverse = bool(demand.sweep.x.flip)
        step_order = reverse and wanted.output == "sequence" and not any(y.flip for y in outputs)
        directions.append(replace(demand.sweep.direction, reverse=reverse, step_order=step_order))
    return Layer(
        first.cell,
        arranged(first.x.value, first.x.axes, axes),
        tuple(directions),
        time_major,
        wanted.output,
        wanted.merged.kind if wanted.merged else "none",
        final_states=any(any(demand.finals) for demand in wanted.directions),
        mask=mask,
        masked_output=first.masked_output,
        lengths=first.lengths,
    )


def _replacements(
    layer: Layer, wanted: Demands, results: list[Operand]
) -> Iterator[tuple[Value, Operand]]:
    axes = _axes(layer.time_major) if layer.output == "sequence" else STATE_AXES
    if wanted.merged:
        merged = results.pop(0)
        yield from ((y.value, arranged(merged, axes, y.axes)) for y in wanted.merged.results)
    elif layer.output != "none":
        for demand, direction in zip(wanted.directions, layer.directions):
            flip = False if direction.step_order else demand.sweep.x.flip
            yield from _outputs(demand, results.pop(0), axes, flip)
    for demand in wanted.directions:
        yield from demand.sweep.others.items()
        states = [results.pop(0) for _ in range(STATES[layer.cell] * layer.final_states)]
        for state, layouts in zip(states, demand.finals):
            yield from ((each.value, arranged(state, STATE_AXES, each.axes)) for each in layouts)


def _outputs(
    demand: Demand, output: Operand, axes: str, flip: bool | Value
) -> Iterator[tuple[Value, Operand]]:
    """`flip` is that of the output."""
    for layout in demand.outputs:
        ordered = flipped(output, axes, (flip, layout.flip)) if TIME in axes else output
        yield layout.value, arranged(ordered, axes, layout.axes)
    for step, layout in demand.steps:
        at = len(demand.sweep.steps) - 1 - step if flip else step
        begin = [at if role == TIME else 0 for role in axes]
        taken = op.SLICE(output, begin, [1 if role == TIME else -1 for role in axes])
        yield layout.value, arranged(taken, axes, layout.axes)
