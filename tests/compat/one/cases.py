"""For each of ONE's flags: a model that it rewrites, and a near one that it must leave."""

from typing import Any, NamedTuple

import numpy as np

from circlepass.compat.one.narrowed import OTHER
from circlepass.ir import Buffer, TensorType, Value
from circlepass.rewrite import op
from circlepass.surgery.bcq import FIRST_MAGIC, LAST_MAGIC
from tests.compat.one.builders import conv, custom, dwconv, fc, tconv
from tests.support import f32, i8, i32, quantization, scaled, tensor, weights

CHANGED = "partly validated"  # it changes results on purpose


class Case(NamedTuple):
    fires: Any
    ops: str  # that are left, in order
    declines: Any
    because: str | None  # None: the pass gives no reasons
    status: str = "validated"


IMAGE, ROWS, CUBE = f32("x", 1, 5, 6, 3), f32("x", 2, 3), f32("x", 2, 3, 4)
GAMMA, BETA = weights(4, seed=1), weights(4, seed=2)
TO_NHWC, TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


def constant(*shape):
    return Value.constant(weights(*shape))


def used(term):
    return Value(term.type, "x") + term


def folds(make, *shape):
    """It folds on a constant, and not on an input."""
    return Case(used(make(constant(*shape))), "ADD", make(f32("x", *shape)), "is not constant")


def with_relu(term, other):
    return op.ADD(term, other, fused_activation_function="RELU")


def quantized(x, scale=0.05):
    return op.QUANTIZE(x).typed(TensorType("INT8", x.shape, quantization(scale)))


def requantized(term):
    return scaled(term, 0.25)


def rounded(x, scale=0.05):
    return op.DEQUANTIZE(quantized(x, scale))


def sparse_identity(rows=3):
    vector = lambda *values: (("values", values),)  # noqa: E731
    columns = (
        ("array_indices", vector(0, 1, 2)),
        ("array_indices_type", "Int32Vector"),
        ("array_segments", vector(0, 1, 2, 3)),
        ("array_segments_type", "Int32Vector"),
        ("format", "SPARSE_CSR"),
    )
    sparsity = ("dim_metadata", ((("dense_size", rows),), columns)), ("traversal_order", (0, 1))
    return Value(TensorType("FLOAT32", (3, 3), None, sparsity), data=Buffer(weights(3).tobytes()))


def bcq_outputs(outputs, matrix, is_left=False, units=None, magic=FIRST_MAGIC, decoded=()):
    """The outputs of a model from one-import-bcq, with one code of one bit for `matrix`."""
    units = units or matrix.shape[0 if is_left else -1]
    header = np.int32([magic, 1, len(outputs), 7 + len(decoded), LAST_MAGIC])
    counts = [np.int32([1]), np.int32([units]), np.int32([1])]
    code = [np.array([is_left]), weights(units), np.ones((units, 1), np.int32), *counts, matrix]
    return [Value.constant(header), *outputs, *map(Value.constant, [*code, *decoded])]


def normalized(x, axes):
    """With gamma and beta, as TensorFlow spells a normalisation."""
    mean = op.MEAN(x, axes, keep_dims=True)
    variance = op.MEAN(op.SQUARED_DIFFERENCE(x, mean), axes, keep_dims=True)
    factor = op.RSQRT(variance + 1e-3) * weights(x.shape[-1])
    return x * factor + (weights(x.shape[-1], seed=1) - mean * factor)


def clamped_norm(x, axes, is_centred=True):
    x = x - op.MEAN(x, axes, keep_dims=True) if is_centred else x
    return x * op.RSQRT(op.MAXIMUM(op.MEAN(x * x, axes, keep_dims=True), 1e-5))


def rms(x):
    return x * op.RSQRT(op.MEAN(x * x, [-1], keep_dims=True) + 1e-5)


def rope(positions):
    x = f32("x", 1, 2, positions, 8)
    low, high = (
        op.STRIDED_SLICE(x, [0, 0, 0, i], [1, 2, positions, i + 4], [1] * 4) for i in (0, 4)
    )
    turned = op.CONCATENATION(-high, low, axis=3)
    return x * f32("y", 1, 1, positions, 8) + turned * f32("z", 1, 1, positions, 8)


def gelu(x, cubic):
    return x * 0.5 * (op.TANH((x + x * x * x * cubic) * 0.7978845608) + 1)


def fc_erf_fc(factor):
    scaled_fc = op.FULLY_CONNECTED(ROWS, weights(4, 3) * factor, weights(4) * factor)
    return fc(fc(ROWS) * (custom("Erf", [scaled_fc], scaled_fc.type) + 1), 5)


def guarded_gather(modulus):
    return op.GATHER(f32("x", 9, 2), op.FLOOR_MOD(i32("i", 4) + modulus, modulus))


def padded_pool(x):
    padded = op.PADV2(op.TRANSPOSE(x, TO_NCHW), [[0, 0], [0, 0], [2, 1], [0, 1]], -1e30)
    window = {"filter_height": 3, "filter_width": 2, "padding": "VALID"}
    return op.MAX_POOL_2D(op.TRANSPOSE(padded, TO_NHWC), **window)


def argmax_pool(window):
    pooled = f32("y", 1, 2, 3, 3).type
    options = {"ksize": window, "strides": [1, 2, 2, 1], "padding": "VALID"}
    types = pooled, pooled._replace(dtype="INT64")
    return custom("MaxPoolWithArgmax", [IMAGE], *types, **options).results()


def split_v(name, sizes):
    operands = [CUBE, Value.constant(np.int64(sizes)), 2]
    return custom(name, operands, *(CUBE.type.with_shape([2, 3, n]) for n in sizes)).results()


def lstm(peephole=None):
    x, units = f32("x", 2, 3, 5), 4
    states = [f32(name, 2, units) for name in "hc"]
    for state in states:
        state.is_variable = True
    matrices = [weights(units, n, seed=gate) for n in (5, units) for gate in range(4)]
    biases = [weights(units, seed=gate) for gate in range(4)]
    operands = [x, *matrices, *[peephole] * 3, *biases, None, None, *states, *[None] * 4]
    layer = op.UNIDIRECTIONAL_SEQUENCE_LSTM(*operands, fused_activation_function="TANH")
    return layer.typed(x.type.with_shape([2, 3, units]))


def twice(first, second):
    return [first(ROWS) * 2, second(ROWS) * 3]


WIDE, BYTES, ROOT = tensor("INT64", "x", 3), i8("x", 2, 3), op.SQRT(op.EXP(ROWS))
CASES = {
    "common_subexpression_elimination": Case(
        twice(op.TANH, op.TANH),
        "TANH MUL MUL",
        [op.TANH(ROWS), op.TANH(ROWS)],
        "an operator of its own",
    ),
    "convert_nchw_to_nhwc": Case(
        op.TRANSPOSE(
            conv(op.TRANSPOSE(op.RELU(op.TRANSPOSE(conv(IMAGE), TO_NCHW)), TO_NHWC)), TO_NCHW
        ),
        "CONV_2D RELU CONV_2D TRANSPOSE",
        op.RELU(conv(IMAGE)),
        "it works in NHWC already",
    ),
    "decompose_hardswish": Case(
        op.HARD_SWISH(ROWS), "", requantized(op.HARD_SWISH(BYTES)), "quantised"
    ),
    "decompose_softmax": Case(
        op.SOFTMAX(ROWS, beta=0.5), "", requantized(op.SOFTMAX(BYTES)), "quantised"
    ),
    "dynamic_batch_to_single_batch": Case(
        conv(f32("x", -1, 5, 6, 3)), "CONV_2D", conv(IMAGE), "no input has an open first dimension"
    ),
    "expand_broadcast_const": Case(
        weights(3, 3, 1) / f32("x", 3, 3, 3),
        "DIV",
        CUBE + weights(2, 1, 4),
        "it is not broadcast along the last axis alone",
    ),
    "fold_add_v2": Case(
        WIDE + custom("AddV2", [Value.constant(np.int64([1, 2, 3]))] * 2, WIDE.type),
        "ADD",
        custom("AddV2", [WIDE, WIDE], WIDE.type),
        "an input is not constant",
    ),
    "fold_cast": folds(lambda x: op.CAST(x, out_data_type="INT32"), 2, 3),
    "fold_densify": Case(
        used(op.DENSIFY(sparse_identity())),
        "ADD",
        used(op.DENSIFY(sparse_identity(rows=9))),
        "cannot be computed",
    ),
    "fold_dequantize": Case(
        used(op.DEQUANTIZE(weights(2, 3).astype(np.float16))),
        "ADD",
        op.DEQUANTIZE(i8("x", 3)),
        "an input is not constant",
    ),
    "fold_dwconv": folds(dwconv, 1, 5, 6, 3),
    "fold_fully_connected": folds(fc, 2, 3),
    "fold_gather": folds(lambda x: op.GATHER(x, [2, 0], axis=1), 2, 3),
    "fold_mul": folds(lambda x: op.MUL(x, weights(3)), 2, 3),
    "fold_reshape": folds(lambda x: op.RESHAPE(x, [3, 2]), 2, 3),
    "fold_shape": Case(
        op.SHAPE(CUBE) + i32("y", 3),
        "ADD",
        op.SHAPE(f32("x", -1, 3)),
        "the shape is known only at run time",
    ),
    "fold_sparse_to_dense": folds(lambda x: op.SPARSE_TO_DENSE([0, 3], [5], x, 1.5), 2),
    "fold_squeeze": folds(op.SQUEEZE, 2, 1, 3),
    "forward_reshape_to_unaryop": Case(
        op.MEAN(op.ABS(op.RESHAPE(CUBE, [1, 1, 6, 4])) * weights(1, 1, 1, 1), [3], keep_dims=True),
        "ABS MUL MEAN RESHAPE",
        op.RESHAPE(CUBE, [4, 6]) * weights(6),
        "the constant has several numbers",
    ),
    "forward_transpose_op": Case(
        op.ABS(op.TRANSPOSE(CUBE, [1, 2, 0]) * weights(4, 2)),
        "MUL ABS TRANSPOSE",
        op.TRANSPOSE(CUBE, [1, 2, 0]) + f32("y", 3, 4, 2),
        "neither constant nor transposed",
    ),
    "fuse_activation_function": Case(
        op.RELU6(conv(IMAGE)),
        "CONV_2D",
        op.RELU(op.ADD(ROWS, 1, fused_activation_function="TANH")),
        "it follows TANH",
    ),
    "fuse_add_to_fullyconnected_bias": Case(
        fc(ROWS + weights(3)), "FULLY_CONNECTED", fc(ROWS * 2), OTHER
    ),
    "fuse_add_with_conv": Case(conv(IMAGE) + BETA, "CONV_2D", conv(IMAGE) * GAMMA, OTHER),
    "fuse_add_with_fully_connected": Case(
        fc(ROWS) + BETA, "FULLY_CONNECTED", conv(IMAGE) + BETA, OTHER
    ),
    "fuse_add_with_tconv": Case(tconv(IMAGE) + BETA, "TRANSPOSE_CONV", fc(ROWS) + BETA, OTHER),
    "fuse_batchnorm_with_conv": Case(
        with_relu(conv(IMAGE) * GAMMA, BETA), "CONV_2D", tconv(IMAGE) * GAMMA + BETA, OTHER
    ),
    "fuse_batchnorm_with_dwconv": Case(
        dwconv(IMAGE) * GAMMA[:3] + BETA[:3], "DEPTHWISE_CONV_2D", conv(IMAGE) * GAMMA + BETA, OTHER
    ),
    "fuse_batchnorm_with_tconv": Case(
        tconv(IMAGE) * GAMMA + BETA, "TRANSPOSE_CONV", conv(IMAGE) * GAMMA + BETA, OTHER
    ),
    "fuse_bcq": Case(
        bcq_outputs([fc(ROWS)], weights(4, 3).T),
        "TRANSPOSE BCQ_FULLY_CONNECTED TRANSPOSE",
        bcq_outputs([fc(ROWS)], weights(4, 3).T, magic=7),
        "no BCQ codes",
    ),
    "fuse_gelu": Case(gelu(ROWS, 0.044715), "GELU", gelu(ROWS, 0.05), "another function"),
    "fuse_horizontal_fc_layers": Case(
        with_relu(fc(ROWS), fc(ROWS, seed=1)),
        "FULLY_CONNECTED",
        fc(ROWS) + fc(ROWS, units=1),
        "differ in shape",
    ),
    "fuse_instnorm": Case(
        normalized(IMAGE, [1, 2]), "INSTANCE_NORM", clamped_norm(IMAGE, [1, 2]), "clamped"
    ),
    "fuse_mean_with_mean": Case(
        op.MEAN(op.MEAN(CUBE, [0]), [1]), "MEAN", op.SUM(op.SUM(CUBE, [0]), [1]), OTHER
    ),
    "fuse_mul_to_fullyconnected_weights": Case(
        fc(ROWS * weights(3)), "FULLY_CONNECTED", fc(ROWS + 0.5), OTHER
    ),
    "fuse_mul_with_conv": Case(conv(IMAGE) * GAMMA, "CONV_2D", conv(IMAGE) + BETA, OTHER),
    "fuse_mul_with_div": Case(
        [3 / (ROWS * 2), ROWS * 5 / weights(3)],
        "DIV MUL",
        3 / (ROWS * 0),
        "a constant would not be finite",
    ),
    "fuse_mul_with_fullyconnected": Case(
        fc(ROWS) * GAMMA,
        "FULLY_CONNECTED",
        fc(ROWS) * weights(2, 1),
        "its constant is not one number for each channel",
    ),
    "fuse_mul_with_rmsnorm": Case(
        op.RMS_NORM(CUBE, [1.0], epsilon=1e-5) * GAMMA,
        "RMS_NORM",
        op.RMS_NORM(CUBE, [1.0], epsilon=1e-5) * weights(3, 1),
        "its factor is not per channel",
    ),
    "fuse_preactivation_batchnorm": Case(
        conv(op.PAD(with_relu(conv(IMAGE) * abs(GAMMA), BETA), [[0, 0], [1, 2], [0, 1], [0, 0]])),
        "CONV_2D PAD CONV_2D",
        conv(with_relu(conv(IMAGE) * -abs(GAMMA), BETA)),
        "a gamma is negative",
    ),
    "fuse_prelu": Case(
        op.RELU(ROWS) + (ROWS - op.ABS(ROWS)) * weights(3) * 0.5,
        "PRELU",
        op.RELU(ROWS) + (ROWS + op.ABS(ROWS)) * weights(3) * 0.5,
        "another function",
    ),
    "fuse_rmsnorm": Case(
        rms(CUBE), "RMS_NORM", clamped_norm(CUBE, [2], is_centred=False), "clamped"
    ),
    "fuse_rope": Case(rope(1), "ROPE", rope(3), "vary by position"),
    "fuse_rsqrt": Case(
        1 / op.SQRT(op.EXP(ROWS)), "EXP RSQRT", op.TANH([1, 1] / op.SQRT(f32("x", 3, 1))), "widens"
    ),
    "fuse_slice_with_tconv": Case(
        op.SLICE(tconv(IMAGE), [0, 1, 0, 1], [1, 10, 12, 2]),
        "TRANSPOSE_CONV",
        op.SLICE(tconv(IMAGE), [0, 2, 0, 0], [1, 10, 12, 4]),
        "no padding gives its crop",
    ),
    "fuse_transpose_with_mean": Case(
        op.MEAN(op.TRANSPOSE(IMAGE, TO_NCHW), [2, 3]),
        "MEAN",
        op.MEAN(op.TRANSPOSE(IMAGE, TO_NCHW), [2]),
        "the axes that remain are in another order",
    ),
    "make_batchnorm_gamma_positive": Case(
        with_relu(CUBE * -abs(GAMMA), BETA),
        "MUL ADD",
        with_relu(CUBE * abs(GAMMA), BETA),
        "no gamma is negative",
        CHANGED,
    ),
    "remove_duplicate_const": Case((CUBE + GAMMA) * GAMMA, "ADD MUL", CUBE * GAMMA + BETA, None),
    "remove_fakequant": Case(
        op.TANH(op.FAKE_QUANT(ROWS, min=-1.0, max=1.0, num_bits=4)),
        "TANH",
        op.FAKE_QUANT(ROWS, min=-1.0, max=1.0, num_bits=4),
        "an operator of its own",
        CHANGED,
    ),
    "remove_gather_guard": Case(
        guarded_gather(9), "GATHER", guarded_gather(5), "n is not the axis's size"
    ),
    "remove_qdq_for_mpo": Case(
        rounded(rounded(fc(ROWS), 2.0), 0.1),
        "FULLY_CONNECTED QUANTIZE DEQUANTIZE",
        rounded(rounded(op.TANH(ROWS))),
        "does not follow",
        CHANGED,
    ),
    "remove_quantdequant": Case(
        op.TANH(rounded(ROWS, 1.0)),
        "TANH",
        op.DEQUANTIZE(quantized(i8("x", 3), 0.1)),
        "the QUANTIZE changes one scale to another",
        CHANGED,
    ),
    "remove_redundant_quantize": Case(
        quantized(quantized(ROWS)), "QUANTIZE", quantized(ROWS), "it changes the type or the scale"
    ),
    "remove_redundant_reshape": Case(
        op.RESHAPE(op.RESHAPE(CUBE, [6, 4]), [24]),
        "RESHAPE",
        op.RESHAPE(CUBE, [24]),
        "the shape or quantisation changes",
    ),
    "remove_redundant_transpose": Case(
        op.TRANSPOSE(op.TRANSPOSE(CUBE, [1, 2, 0]), [0, 2, 1]),
        "TRANSPOSE",
        op.TRANSPOSE(op.RESHAPE(op.TRANSPOSE(IMAGE, TO_NCHW), [1, 15, 6]), [0, 2, 1]),
        "shorter",
    ),
    "remove_unnecessary_add": Case(op.TANH(ROWS + 0), "TANH", op.TANH(ROWS * 1), OTHER),
    "remove_unnecessary_cast": Case(
        op.TANH(op.CAST(ROWS, out_data_type="FLOAT32")), "TANH", op.TANH(ROWS + 0), OTHER
    ),
    "remove_unnecessary_reshape": Case(
        op.TANH(op.RESHAPE(ROWS, [2, 3])),
        "TANH",
        op.TANH(op.RESHAPE(ROWS, [3, 2])),
        "the shape or quantisation changes",
    ),
    "remove_unnecessary_slice": Case(
        op.TANH(op.SLICE(ROWS, [0, 0], [-1, 3])),
        "TANH",
        op.DEQUANTIZE(requantized(op.SLICE(BYTES, [0, 0], [-1, 3]))),
        "quantisation changes",
    ),
    "remove_unnecessary_split": Case(
        op.TANH(op.SPLIT(0, ROWS, num_splits=1)),
        "TANH",
        op.DEQUANTIZE(requantized(op.SPLIT(0, BYTES, num_splits=1))),
        "quantisation changes",
    ),
    "remove_unnecessary_strided_slice": Case(
        op.TANH(op.STRIDED_SLICE(ROWS, [0, 0], [2, 3], [1, 1])),
        "TANH",
        op.DEQUANTIZE(requantized(op.STRIDED_SLICE(BYTES, [0, 0], [2, 3], [1, 1]))),
        "quantisation changes",
    ),
    "remove_unnecessary_transpose": Case(
        op.TRANSPOSE(op.RESHAPE(op.TRANSPOSE(IMAGE, TO_NCHW), [1, 3, 30]), [0, 2, 1]),
        "RESHAPE",
        op.TRANSPOSE(op.RESHAPE(op.TRANSPOSE(IMAGE, TO_NCHW), [1, 15, 6]), [0, 2, 1]),
        "shorter",
    ),
    "replace_cw_mul_add_with_depthwise_conv": Case(
        with_relu(IMAGE * GAMMA[:3], BETA[:3]),
        "DEPTHWISE_CONV_2D",
        IMAGE * weights(6, 1) + 1,
        "its factor is not per channel",
    ),
    "replace_non_const_fc_with_batch_matmul": Case(
        op.FULLY_CONNECTED(ROWS, f32("y", 4, 3)),
        "BATCH_MATMUL",
        fc(ROWS),
        "its weights are constant",
    ),
    "replace_sub_with_add": Case(CUBE - BETA, "ADD", i32("i", 3) - 1, "not float32"),
    "replace_with_fc_gelu_fc": Case(
        fc_erf_fc(np.float32(0.5**0.5)),
        "FULLY_CONNECTED GELU FULLY_CONNECTED",
        fc_erf_fc(np.float32(0.7)),
        "the root of 2",
    ),
    "resolve_customop_add": Case(
        custom("AddV2", [ROWS, ROWS], ROWS.type),
        "ADD",
        custom("Mul", [ROWS, ROWS], ROWS.type),
        OTHER,
    ),
    "resolve_customop_batchmatmul": Case(
        custom("BatchMatMulV2", [CUBE, CUBE], f32("y", 2, 3, 3).type, adj_y=True),
        "BATCH_MATMUL",
        custom("BatchMatMulV2", [CUBE, CUBE], CUBE.type),
        "do not fit",
    ),
    "resolve_customop_matmul": Case(
        custom("MatMul", [ROWS, weights(3, 3)], ROWS.type),
        "FULLY_CONNECTED",
        custom("AddV2", [ROWS, ROWS], ROWS.type),
        OTHER,
    ),
    "resolve_customop_max_pool_with_argmax": Case(
        argmax_pool([1, 2, 2, 1]),
        "",
        argmax_pool([1, 2, 2, 3]),
        "its window spans the batch or the channels",
    ),
    "resolve_customop_splitv": Case(
        split_v("SplitV", [1, 3]),
        "SPLIT_V",
        split_v("MySplit", [1, 3]),
        "no builtin is known to match it",
    ),
    "resolve_former_customop": Case(
        custom("BroadcastTo", [f32("x", 3), [2, 3]], ROWS.type),
        "BROADCAST_TO",
        custom("AddV2", [ROWS, ROWS], ROWS.type),
        OTHER,
    ),
    "shuffle_weight_to_16x1float32": Case(
        fc(ROWS, 32), "FULLY_CONNECTED", fc(ROWS, 24), "its rows are no multiple of 16"
    ),
    "substitute_expand_dims_to_reshape": Case(
        op.EXPAND_DIMS(ROWS, -2),
        "RESHAPE",
        op.EXPAND_DIMS(f32("x", -1, -1), 0),
        "several of its sizes are open",
    ),
    "substitute_pack_to_reshape": Case(
        op.PACK(ROWS, axis=1),
        "RESHAPE",
        op.PACK(ROWS, ROWS, axis=1),
        "it does not give each element of its input once",
    ),
    "substitute_padv2_to_pad": Case(
        padded_pool(op.RELU(IMAGE)),
        "RELU TRANSPOSE PAD TRANSPOSE MAX_POOL_2D",
        padded_pool(IMAGE),
        "its input may be negative",
    ),
    "substitute_splitv_to_split": Case(
        op.SPLIT_V(CUBE, [2, 2], 2, num_splits=2).results(),
        "SPLIT",
        op.SPLIT_V(CUBE, [1, 3], 2, num_splits=2).results(),
        "its parts differ in size",
    ),
    "substitute_squeeze_to_reshape": Case(
        op.SQUEEZE(i8("x", 2, 1, 3)),
        "RESHAPE",
        op.SQUEEZE(f32("x", -1, 1, -1), squeeze_dims=[1]),
        "several of its sizes are open",
    ),
    "substitute_strided_slice_to_reshape": Case(
        op.STRIDED_SLICE(IMAGE, [0] * 4, [1, 5, 6, 3], [1] * 4, shrink_axis_mask=1),
        "RESHAPE",
        op.STRIDED_SLICE(IMAGE, [0] * 4, [1, 5, 6, 3], [1] * 4, shrink_axis_mask=2),
        "it does not give each element of its input once",
    ),
    "substitute_transpose_to_reshape": Case(
        op.TRANSPOSE(i8("x", 1, 3, 4), [1, 2, 0]),
        "RESHAPE",
        op.TRANSPOSE(f32("x", 1, 3, 3), [2, 1, 0]),
        "it changes the order of the elements",
    ),
    "transform_min_max_to_relu6": Case(
        op.MAXIMUM(op.MINIMUM(ROWS * 9, 6), 0), "MUL RELU6", op.RELU(op.MINIMUM(ROWS, 6)), OTHER
    ),
    "transform_min_relu_to_relu6": Case(
        op.RELU(op.MINIMUM(ROWS * 9, 6)),
        "MUL RELU6",
        op.RELU(op.MINIMUM(ROWS, 5)),
        "clamps to 0..5",
    ),
    "transform_sqrt_div_to_rsqrt_mul": Case(
        ROWS / op.SQRT(op.EXP(ROWS)), "EXP RSQRT MUL", [ROWS / ROOT, ROOT], "another user"
    ),
    "unroll_unidirseqlstm": Case(lstm(), "", lstm(peephole=weights(4)), "peepholes"),
}
# Near models in which a flag finds nothing to decline.
UNMATCHED = {
    "common_subexpression_elimination": twice(op.TANH, op.SIN),
    "decompose_hardswish": op.RELU(ROWS),
    "decompose_softmax": op.RELU(ROWS),
    "fold_densify": used(op.NEG(constant(3))),
    "fuse_activation_function": op.TANH(conv(IMAGE)),
    "fuse_instnorm": normalized(IMAGE, [3]),
    "fuse_rmsnorm": CUBE * op.RSQRT(op.MEAN(CUBE, [2], keep_dims=True)),
    "fuse_rsqrt": 2 / op.SQRT(ROWS),
    "remove_fakequant": op.TANH(ROWS),
    "remove_redundant_transpose": op.TRANSPOSE(CUBE, [1, 2, 0]),
    "remove_unnecessary_slice": op.TANH(op.SLICE(ROWS, [0, 0], [-1, 2])),
    "remove_unnecessary_split": op.SPLIT(0, ROWS, num_splits=2).results(),
    "remove_unnecessary_strided_slice": op.TANH(
        op.STRIDED_SLICE(ROWS, [0, 0], [2, 0], [1, -1], begin_mask=2, end_mask=2)
    ),
    "replace_sub_with_add": BETA - CUBE,
    "substitute_squeeze_to_reshape": op.EXPAND_DIMS(ROWS, 0),
    "transform_sqrt_div_to_rsqrt_mul": op.SQRT(ROWS) / ROWS,
    "unroll_unidirseqlstm": fc(ROWS),
}
