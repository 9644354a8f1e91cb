"""Pins the open dimensions of a model's inputs, and carries them through every graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral

from circlepass.analysis.shapes import Shapes, has_one_caller, narrowed
from circlepass.errors import UsageError
from circlepass.ir import UNKNOWN, Graph, Model, Node, Shape, Value
from circlepass.ir.types import MAX_DIMENSION
from circlepass.ir.walk import upstream
from circlepass.ops.table import ROWS
from circlepass.passes.fold.constants import fold_constants
from circlepass.passes.fold.shapes import fold_shapes, infer_types, refine_outputs
from circlepass.rewrite import Context
from circlepass.rewrite.driver import run_group
from circlepass.surgery.names import Names, listed, look_up, names_of, title

PIN_SHAPES = "pin_shapes"  # the name under which the summary counts it
MAX_WARNINGS = 5

InputShapes = Mapping[str | None, Sequence[int]]  # by input name; None stands for the only input
Wanted = dict[Value, Shape]


def named_shapes(model: Model, input_shapes: InputShapes) -> Wanted:
    """Raises UsageError for a name or a shape that fits no input."""
    wanted: Wanted = {}
    for name, shape in input_shapes.items():
        for value in _inputs_named(model, name):
            dims = _checked(model, value, shape)
            if wanted.setdefault(value, dims) != dims:
                raise UsageError(f"{model.label}: the input {title(value)} is given two shapes")
    return wanted


def pin_shapes(ctx: Context, wanted: Wanted) -> None:
    """Raises UsageError for a shape that the model cannot take. -1 leaves a dimension as it is."""
    model = ctx.model
    before = {value: value.type for _, value in _inputs(model)}
    misfits = _misfits(model)
    for graph, value in _inputs(model):
        if value in wanted:
            ctx.edit.retype(
                graph, value, narrowed(value.type, value.type.with_shape(wanted[value]))
            )
    ctx.expect.fixed_sizes = True
    if changed := sum(value.type != old for value, old in before.items()):
        ctx.applied[PIN_SHAPES] += changed
    for node, problem in _misfits(model).items():
        if node not in misfits:
            raise UsageError(f"{model.label}: the pinned shapes do not fit {node}: {problem}")
    running = ctx.pass_name, ctx.pass_guard
    refine_outputs(ctx)
    run_group([infer_types, fold_shapes, fold_constants], ctx)
    refine_outputs(ctx)
    ctx.pass_name, ctx.pass_guard = running


def pin_stated_sizes(ctx: Context, passes: str) -> None:
    """For passes whose result holds only at the input sizes that the file states."""
    if not ctx.expect.fixed_sizes:
        ctx.expect.fixed_sizes = True
        ctx.warn(f"{passes} pinned the input sizes that the file states: do not resize the result")


def _misfits(model: Model) -> dict[Node, str]:
    shapes = Shapes(may_enter=has_one_caller(model))
    for graph in model.entries:
        shapes.visit(graph, graph.inputs)
    return shapes.sure_misfits()


def entry_graphs(model: Model) -> list[Graph]:
    """Those that an application can call."""
    return list(dict.fromkeys([model.main, *(each.graph for each in model.signatures)]))


def _inputs(model: Model) -> Iterator[tuple[Graph, Value]]:
    return ((graph, value) for graph in entry_graphs(model) for value in graph.inputs)


def _inputs_named(model: Model, name: str | None) -> list[Value]:
    """In every signature that has such an input; "key/name" is that of one signature."""
    if name is None:
        return _only_inputs(model)
    names: Names = {}
    for graph, value in _inputs(model):
        for each in names_of(model, graph, [value]):
            names.setdefault(each, []).append(value)
    for signature in model.signatures:
        for alias, value in signature.inputs:
            names.setdefault(f"{signature.key}/{alias}", [value])
    return names.get(name) or [look_up(model, name, names, "input")]


def _only_inputs(model: Model) -> list[Value]:
    """Of each signature its only input, or its only open one."""
    are_open = [[v for v in graph.inputs if not v.type.is_static] for graph in entry_graphs(model)]
    choices = list(filter(None, are_open)) or [model.main.inputs]
    for values in choices:
        if len(values) != 1:
            have = f"write NAME=DIMS, for {listed(map(title, values))}" if values else "it has none"
            raise UsageError(f"{model.label}: the shape is for which input? {have}")
    return [values[0] for values in choices]


def _checked(model: Model, value: Value, shape: Sequence[int]) -> Shape:
    if not isinstance(shape, Iterable):
        raise UsageError(f"{model.label}: the shape of {title(value)} is a list, not {shape!r}")
    old = value.type
    problem = f"{model.label}: the input {title(value)} is {old} and cannot be {list(shape)}"
    if not all(
        dim == UNKNOWN or (isinstance(dim, Integral) and 0 < dim <= MAX_DIMENSION) for dim in shape
    ):
        raise UsageError(f"{problem}: a dimension is 1 to {MAX_DIMENSION}, or -1 to leave it")
    if old.ranked and len(shape) != old.rank:
        raise UsageError(f"{problem}: it has {old.rank} dimensions")
    return tuple(map(int, shape))


def warn_dynamic(ctx: Context) -> None:
    """Name the inputs and operators that are the reason why any tensor is still dynamic."""
    causes = [
        f"the input {title(value)} is still {value.type}; pin it with --input-shape"
        for _, value in _inputs(ctx.model)
        if _is_dynamic(value)
    ]
    for graph in ctx.model.graphs():
        for node in graph.nodes:
            result = next((v for v in node.outputs if v.uses and _is_dynamic(v)), None)
            if result is not None and _starts_it(node):
                causes.append(f"{node} stays dynamic, as {result.type}: {_reason(node)}")
    for cause in causes[:MAX_WARNINGS]:
        ctx.warn(cause)
    if len(causes) > MAX_WARNINGS:
        ctx.warn(f"{len(causes) - MAX_WARNINGS} more inputs or operators stay dynamic")


def _is_dynamic(value: Value) -> bool:
    return not value.type.is_static and value.type.dtype not in ("RESOURCE", "VARIANT")


def _starts_it(node: Node) -> bool:
    """False where the node only passes on what is open in an operand, or in a SHAPE before it."""
    behind = upstream(node.operands, lambda value: value.type.dtype in ("INT32", "INT64"))
    return not any(map(_is_dynamic, behind))


def _reason(node: Node) -> str:
    if node.op == "WHILE":
        return "a loop variable may change its shape"
    if node.subgraphs:
        return "the graphs that it calls give no fixed shape"
    if node.op in ("WHERE", "UNIQUE"):
        return "its size depends on the data"
    roles = zip(ROWS[node.op].operands[1:] if node.op in ROWS else (), node.inputs[1:])
    computed = [
        role.rstrip("?")
        for role, value in roles
        if value is not None and not value.is_constant and value.type.dtype in ("INT32", "INT64")
    ]
    if computed:
        return f"it gets its {' and '.join(computed)} at run time"
    if node.op in ("FILL", "RANGE"):
        return "it gets its size at run time"
    return "circlepass cannot work out the shape of its result"
