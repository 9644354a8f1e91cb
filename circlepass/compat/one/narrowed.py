"""ONE's flags that are a general pass, held to the operators that the flag names."""

from __future__ import annotations

from circlepass.compat.one.folds import folder
from circlepass.ir import Model
from circlepass.ops.tensorflow.attributes import tensorflow_name
from circlepass.passes.fold.shapes import fold_shapes
from circlepass.passes.fuse.activation import fuse_activation, fuse_relu6
from circlepass.passes.fuse.affine import fuse_affine_after, fuse_affine_before
from circlepass.passes.fuse.siblings import fuse_sibling_fc
from circlepass.passes.legalize.custom import resolve_custom_ops
from circlepass.passes.recurrent.unroll import unroll_sequence_ops
from circlepass.passes.simplify.identities import remove_identities
from circlepass.passes.simplify.reductions import merge_reductions
from circlepass.passes.simplify.reshape import remove_unnecessary_reshape
from circlepass.passes.simplify.slices import splitv_to_split
from circlepass.passes.simplify.views import merge_views
from circlepass.rewrite import Context, Pass, Rewrite, model_pass, narrow, require
from circlepass.rewrite.commit import Guard
from circlepass.surgery.shapes import pin_shapes

OTHER = "this flag is for other operators"


def at(roots: str, before: str = "") -> Guard:
    """Only rewrites of one of `roots` that also remove one of `before`, if any is named."""

    def guard(rewrite: Rewrite) -> None:
        root = rewrite.root
        require((tensorflow_name(root) or root.op) in roots.split(), OTHER)
        earlier = {node.op for node in rewrite.removed if node is not root}
        require(not before or not earlier.isdisjoint(before.split()), OTHER)

    return guard


def _after(name: str, steps: str, layer: str) -> Pass:
    doc = f"Fold a constant {steps.replace(' ', ' and ')} into the {layer} before it."
    return narrow(name, doc, fuse_affine_after, guard=at(steps, layer))


def _before(name: str, step: str) -> Pass:
    doc = f"Fold a constant {step} into the FULLY_CONNECTED after it."
    return narrow(name, doc, fuse_affine_before, guard=at("FULLY_CONNECTED", step))


def _identity(operator: str) -> Pass:
    doc = f"Drop each {operator} that returns its input."
    name = f"remove_unnecessary_{operator.lower()}"
    return narrow(name, doc, remove_identities, guard=at(operator))


def _resolved(name: str, operators: str) -> Pass:
    doc = f"Replace the custom or Flex operator {operators.split()[0]} with builtins."
    return narrow(name, doc, resolve_custom_ops, guard=at(operators))


def _relu6(name: str, floor: str) -> Pass:
    def guard(rewrite: Rewrite) -> None:
        require({node.op for node in rewrite.removed} >= {"MINIMUM", floor}, OTHER)
        require(rewrite.added[0].op == "RELU6", "it does not clamp to 0..6")

    doc = f"Replace a MINIMUM and a {floor} that clamp to 0..6 with RELU6."
    return narrow(name, doc, fuse_relu6, guard=guard)


def _adds_constants(rewrite: Rewrite) -> None:
    at("AddV2 ADD")(rewrite)
    require(all(value.is_constant for value in rewrite.root.operands), "an input is not constant")


def _follows_its_like(rewrite: Rewrite) -> None:
    root = rewrite.root
    require(root.input(0).made_by(root.op), f"it follows no {root.op}")
    require(all(node.op == root.op for node in rewrite.removed), OTHER)


def _joins_transposes(rewrite: Rewrite) -> None:
    at("TRANSPOSE")(rewrite)
    _follows_its_like(rewrite)


def _leaves_no_transpose(rewrite: Rewrite) -> None:
    at("TRANSPOSE")(rewrite)
    require(not rewrite.added or rewrite.root.input(0).made_by("RESHAPE"), "it follows no RESHAPE")
    require(all(node.op == "RESHAPE" for node in rewrite.added), "it changes the order")


@model_pass()
def dynamic_batch_to_single_batch(model: Model, ctx: Context) -> None:
    """Pin the open first dimension of every input to 1, as `--batch 1` does."""
    inputs = (value for graph in model.entries for value in graph.inputs)
    if wanted := {value: (1, *value.shape[1:]) for value in inputs if value.shape[:1] == (-1,)}:
        pin_shapes(ctx, wanted)
    elif model.main.nodes:
        ctx.decline(model.main.nodes[0], "no input has an open first dimension")


PASSES = [
    narrow(
        "fold_add_v2",
        "Compute each custom AddV2, and each ADD, whose inputs are constant.",
        resolve_custom_ops,
        folder("ADD"),
        guard=_adds_constants,
    ),
    narrow(
        "fold_shape",
        "Replace each SHAPE that is known with a constant.",
        fold_shapes,
        guard=at("SHAPE"),
    ),
    narrow("fuse_activation_function", fuse_activation.summary, fuse_activation),
    _before("fuse_add_to_fullyconnected_bias", "ADD"),
    _before("fuse_mul_to_fullyconnected_weights", "MUL"),
    _after("fuse_add_with_conv", "ADD", "CONV_2D"),
    _after("fuse_add_with_fully_connected", "ADD", "FULLY_CONNECTED"),
    _after("fuse_add_with_tconv", "ADD", "TRANSPOSE_CONV"),
    _after("fuse_batchnorm_with_conv", "MUL ADD", "CONV_2D"),
    _after("fuse_batchnorm_with_dwconv", "MUL ADD", "DEPTHWISE_CONV_2D"),
    _after("fuse_batchnorm_with_tconv", "MUL ADD", "TRANSPOSE_CONV"),
    _after("fuse_mul_with_conv", "MUL", "CONV_2D"),
    _after("fuse_mul_with_fullyconnected", "MUL", "FULLY_CONNECTED"),
    narrow(
        "fuse_horizontal_fc_layers",
        "Replace the ADD of two FULLY_CONNECTED of one input with one, by adding their weights.",
        fuse_sibling_fc,
        guard=at("ADD"),
    ),
    narrow("fuse_mean_with_mean", "Merge a MEAN of a MEAN.", merge_reductions, guard=at("MEAN")),
    narrow(
        "remove_redundant_reshape",
        "Merge a RESHAPE of a RESHAPE.",
        remove_unnecessary_reshape,
        guard=_follows_its_like,
    ),
    narrow(
        "remove_redundant_transpose",
        "Merge a TRANSPOSE of a TRANSPOSE, or drop both.",
        merge_views,
        guard=_joins_transposes,
    ),
    narrow(
        "remove_unnecessary_transpose",
        "Replace TRANSPOSE, RESHAPE and TRANSPOSE that keep the elements' order with one RESHAPE.",
        merge_views,
        guard=_leaves_no_transpose,
    ),
    *map(_identity, ("ADD", "CAST", "SLICE", "SPLIT", "STRIDED_SLICE")),
    _resolved("resolve_customop_add", "AddV2"),
    _resolved("resolve_customop_batchmatmul", "BatchMatMulV2 BatchMatMulV3 BatchMatMul"),
    _resolved("resolve_customop_matmul", "MatMul"),
    _resolved("resolve_customop_max_pool_with_argmax", "MaxPoolWithArgmax"),
    _resolved("resolve_customop_splitv", "SplitV"),
    _resolved("resolve_former_customop", "BroadcastTo"),
    narrow("substitute_splitv_to_split", splitv_to_split.summary, splitv_to_split),
    _relu6("transform_min_max_to_relu6", "MAXIMUM"),
    _relu6("transform_min_relu_to_relu6", "RELU"),
    narrow(
        "unroll_unidirseqlstm",
        "Write out each float UNIDIRECTIONAL_SEQUENCE_LSTM. Every call then starts from zeros.",
        unroll_sequence_ops,
        guard=at("UNIDIRECTIONAL_SEQUENCE_LSTM"),
    ),
]
