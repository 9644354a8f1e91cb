"""ONE's rules around TRANSPOSE_CONV and MAX_POOL_2D."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.ops.constants import ints, uniform_value
from circlepass.ops.indexing import margins_of, permutation_of
from circlepass.ops.signs import floor_of
from circlepass.ops.table import FUSABLE, has_effects
from circlepass.ops.windows import windows_of
from circlepass.passes.fuse.operands import floats
from circlepass.rewrite import Declined, Operand, Pass, Term, known, op, require, rule
from circlepass.rewrite.inline import altered, reapplied


@rule(
    lambda full, begin, activation: op.SLICE(
        full @ op.TRANSPOSE_CONV(..., fused_activation_function=activation), begin, ...
    )
)
def fuse_slice_with_tconv(full: Value, begin: Value, out: Value) -> Term:
    """Let a TRANSPOSE_CONV compute only what the SLICE after it keeps.

    A crop must be one that SAME or VALID padding gives. Any range of channels will do.
    """
    conv = known(full.producer, "it has no producer")
    starts = known(ints(begin), "its start is not constant")
    x, bias = conv.input(2), conv.optional_input(3)
    require(all(v.type.is_static for v in (x, full, out)), "its size is open")
    require(out.type.rank == 4 and out.shape[0] == full.shape[0], "it cuts the batch")
    require(conv.input(1).type.rank == 4, "its weights are not of rank 4")
    axes = list(zip((1, 2), windows_of(conv)))
    for axis, window in axes:
        require(window.stride > 0, "it has no stride")
        before, after = (window.padding(v.shape[axis], x.shape[axis])[0] for v in (full, out))
        require(after == before + starts[axis], "no padding gives its crop")
    operands: list[Operand] = [conv.input(1), x, *([] if bias is None else [bias])]
    if out.shape[3] != full.shape[3]:
        channels = slice(starts[3], starts[3] + out.shape[3])
        operands[::2] = [floats(each, "filter or bias")[channels] for each in operands[::2]]
    for padding in ("VALID", "SAME"):
        if all(window.places(out.shape[axis], padding) == x.shape[axis] for axis, window in axes):
            return reapplied(conv, list(out.shape), *operands, padding=padding)
    raise Declined("no padding gives its size")


def activation_separator() -> Pass:
    """What circle2circle does unless told not to, as ONE's back ends ignore the fused form."""

    @rule(lambda activation: op.TRANSPOSE_CONV(..., fused_activation_function=activation))
    def separate_transposeconv_actfunc(activation: str, node: Node) -> Term:
        require(activation in FUSABLE, "it has no fused activation")
        return op(activation)(altered(node, fused_activation_function="NONE"))

    return separate_transposeconv_actfunc


@rule(lambda x, amounts, fill: op.PADV2(x, amounts, fill), quantized=True)
def substitute_padv2_to_pad(x: Value, amounts: Value, fill: Value, node: Node, out: Value) -> Term:
    """Replace PADV2 with PAD where its fill is zero, or loses in a MAX_POOL_2D as zero would."""
    number = known(uniform_value(fill), "its fill is not constant")
    if number != 0:
        require(number < 0, "its fill is positive")
        require(floor_of(x) >= 0, "its input may be negative")
        widest = list(map(max, known(margins_of(node), "its amounts are not constant")))
        require(_is_only_pooled(out, widest), "its fill reaches beyond a MAX_POOL_2D")
    return op.PAD(x, amounts).typed(out.type)


def _is_only_pooled(value: Value, widest: list[int]) -> bool:
    """Whether only pools read it, with a real element in every window."""

    def hides_fill(node: Node) -> bool:
        if has_effects(node):
            return False
        if node.op == "TRANSPOSE" and (order := permutation_of(node)):
            return _is_only_pooled(node.output, [widest[axis] for axis in order])
        if node.op != "MAX_POOL_2D" or node.options["padding"] != "VALID":
            return False
        window = 1, node.options["filter_height"], node.options["filter_width"], 1
        return all(amount < size for amount, size in zip(widest, window))

    return all(map(hides_fill, value.users))
