"""Runs passes on a model whose doubtful sizes are open, and then states the sizes again.

Rules are right for any size of an open dimension, so none has to know that inputs can be resized.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from circlepass.analysis.resizing import possible_types
from circlepass.analysis.stated import restate, state_results, stated_type
from circlepass.ir import Model, TensorType, Value
from circlepass.ir.walk import with_callees
from circlepass.passes.fold.shapes import infer_types, refine_as_stated
from circlepass.rewrite import Context, Declined, Rewrite, model_pass, narrow, require
from circlepass.rewrite.commit import Guard
from circlepass.rewrite.driver import run_group
from circlepass.surgery.resize import Resizing, add_rows, change_fixed_sizes
from circlepass.surgery.shapes import InputShapes, pin_shapes, pin_stated_sizes
from circlepass.targets.guards import guarded

Run = Callable[[], None]
_Shapes = dict[Value, tuple[TensorType, TensorType]]

MAX_ROUNDS = 6
ONLY_AT_STATED_SIZES = (
    "that would hold only while no input is resized; --batch or --input-shape pins the sizes"
)


@contextmanager
def sizes_open(ctx: Context, resizable: bool, guards: Sequence[Guard] = ()) -> Iterator[bool]:
    """Opens what follows from custom operators, and if `resizable` from the inputs' sizes.

    Gives whether anything was opened. Neither opening nor closing counts as an edit.
    """
    possible = possible_types(ctx.model, resizable)
    for value, found in possible.items():
        value.stated, value.type = value.shape, found
    if not possible:
        with guarded(ctx, guards):
            yield False
        return
    new_values = _NewValues()
    ctx.observers.append(new_values.observe)
    try:
        with guarded(ctx, [new_values.guard, *guards]):
            yield True
    finally:
        ctx.observers.remove(new_values.observe)
        restate(_values(ctx.model))


def set_input_sizes(ctx: Context, input_shapes: InputShapes, batch: int | None) -> None:
    """`--input-shape` and `--batch`: pin what the file leaves open, and change what it fixes."""
    asked = Resizing.asked(ctx, input_shapes, batch)
    if asked.shapes:  # else the user means to run it at another size than the stated one
        change_fixed_sizes(ctx, asked)
        with sizes_open(ctx, resizable=False):
            pin_shapes(ctx, asked.shapes)
        add_rows(ctx, asked)


def run_at_any_size(
    ctx: Context, run: Run, guards: Sequence[Guard], infer: bool = False, repeat: bool = True
) -> None:
    """Repeats `run` while its rewrites change what is open, as a second run would find it.

    With `infer`, the shapes that follow from the stated ones are written down too.
    """
    left: _Shapes | None = None
    for _ in range(MAX_ROUNDS if repeat else 1):
        if infer and not ctx.expect.fixed_sizes:
            with sizes_open(ctx, resizable=False):
                run_group([narrow(infer_types.name, "", model_pass()(refine_as_stated))], ctx)
        with sizes_open(ctx, not ctx.expect.fixed_sizes, guards) as is_open:
            if left is not None and left == _shapes(ctx.model):
                return
            before = ctx.applied.total()
            run()
            if ctx.applied.total() == before or (ctx.expect.fixed_sizes and not is_open):
                return
            left = _shapes(ctx.model)


def try_at_stated_sizes(ctx: Context, run: Run, guards: Sequence[Guard]) -> None:
    """Records as near misses the rewrites that pinning would gain, and makes none of them."""
    if not ctx.expect.fixed_sizes:
        with sizes_open(ctx, False, [*guards, _decline]):
            run()


def fix_sizes_for(ctx: Context, run: Run, guards: Sequence[Guard]) -> None:
    """Lets lowerings that found no form for open sizes take the stated ones, and says so."""
    if ctx.expect.fixed_sizes:
        return
    before = ctx.applied.copy()
    with sizes_open(ctx, False, guards):
        run()
    if names := ", ".join(ctx.applied - before):
        pin_stated_sizes(ctx, names)


def _decline(_: Rewrite) -> None:
    raise Declined(ONLY_AT_STATED_SIZES)


class _NewValues:
    """Gives the results of each rewrite their stated shapes, for the other guards and the file."""

    def __init__(self) -> None:
        self._stay_open: list[Value] = []

    def guard(self, rewrite: Rewrite) -> None:
        state_results(rewrite.added)
        added = set(rewrite.added)
        pairs = [pair for pair in zip(rewrite.old, rewrite.new) if pair[1].producer in added]
        for old, new in pairs:
            if not new.type.is_static and stated_type(old).is_static:
                new.stated = stated_type(old).shape
        slices = _resized_slices(rewrite)
        self._stay_open = [old for old, new in pairs if new in slices]
        require(not any(value.is_output for value in self._stay_open), ONLY_AT_STATED_SIZES)
        for value in slices:
            value.stated = None

    def observe(self, _: Rewrite) -> None:
        """A replaced value lives on as the result of the new operator."""
        for value in self._stay_open:
            value.stated = None


def _resized_slices(rewrite: Rewrite) -> set[Value]:
    """The results that must stay open: LiteRT never resizes that of a SLICE if it is stated fixed.

    Where the old operators held such a SLICE, the original did not run resized either.
    """
    before, after = (
        {node.output for node in with_callees(nodes) if node.op == "SLICE" and node.output.stated}
        for nodes in (rewrite.removed, rewrite.added)
    )
    return set() if before else after


def _values(model: Model) -> Iterator[Value]:
    return (value for graph in model.graphs() for value in graph.values())


def _shapes(model: Model) -> _Shapes:
    return {value: (value.type, stated_type(value)) for value in _values(model)}
