"""ONE's flags, by when they run. Each is the name of a pass."""

from __future__ import annotations


def _names(prefix: str, endings: str) -> tuple[str, ...]:
    return tuple(f"{prefix}_{ending}" for ending in endings.split())


# They change the interface, and so need the model as it came.
FIRST = ("dynamic_batch_to_single_batch", "fuse_bcq")
# They make or find large patterns, before anything can eat the parts.
PATTERNS = (
    *_names("resolve_customop", "add batchmatmul matmul max_pool_with_argmax splitv"),
    "resolve_former_customop",
    "replace_with_fc_gelu_fc",
    *_names("fuse", "gelu prelu instnorm rmsnorm rope"),
    "unroll_unidirseqlstm",
)
LAYOUT = "convert_nchw_to_nhwc"
# None of these undoes another. At one operator they are tried in this order.
MAIN = (
    *_names("fold", "add_v2 cast densify dequantize dwconv fully_connected gather mul reshape"),
    *_names("fold", "shape sparse_to_dense squeeze"),
    *_names("remove", "duplicate_const fakequant gather_guard qdq_for_mpo quantdequant"),
    *_names("remove_redundant", "quantize reshape transpose"),
    *_names("remove_unnecessary", "add cast reshape slice strided_slice split transpose"),
    *_names("substitute", "expand_dims_to_reshape pack_to_reshape padv2_to_pad splitv_to_split"),
    *_names("substitute", "squeeze_to_reshape strided_slice_to_reshape transpose_to_reshape"),
    *_names("fuse", "activation_function horizontal_fc_layers mean_with_mean rsqrt"),
    *_names("fuse", "add_with_conv add_with_fully_connected add_with_tconv slice_with_tconv"),
    *_names("fuse_batchnorm_with", "conv dwconv tconv"),
    *_names("fuse_mul_with", "conv div fullyconnected rmsnorm"),
    *_names("fuse", "add_to_fullyconnected_bias mul_to_fullyconnected_weights transpose_with_mean"),
    "make_batchnorm_gamma_positive",
    "fuse_preactivation_batchnorm",
    *_names("transform", "min_max_to_relu6 min_relu_to_relu6 sqrt_div_to_rsqrt_mul"),
    *_names("replace", "sub_with_add non_const_fc_with_batch_matmul"),
    *_names("decompose", "hardswish softmax"),
    "common_subexpression_elimination",
)
# These join the others once those have settled, since they take what a fusion would want.
LATE = (
    "forward_reshape_to_unaryop",
    "forward_transpose_op",
    "replace_cw_mul_add_with_depthwise_conv",
)
# Other flags would undo these, or could not read what they write.
LAST = ("expand_broadcast_const", "shuffle_weight_to_16x1float32")

NAMES = (*FIRST, *PATTERNS, LAYOUT, *MAIN, *LATE, *LAST)

O1 = (
    *_names("fold", "add_v2 cast densify dequantize dwconv fully_connected gather shape"),
    "fold_sparse_to_dense",
    *_names("fuse", "add_with_tconv add_with_fully_connected activation_function instnorm prelu"),
    *_names("fuse", "gelu rsqrt mean_with_mean transpose_with_mean slice_with_tconv"),
    "fuse_horizontal_fc_layers",
    *_names("fuse_batchnorm_with", "conv dwconv tconv"),
    *_names("transform", "min_max_to_relu6 min_relu_to_relu6"),
    *_names("remove_redundant", "reshape transpose"),
    *_names("remove_unnecessary", "add reshape slice strided_slice split"),
    "common_subexpression_elimination",
    *_names("resolve_customop", "add batchmatmul matmul max_pool_with_argmax splitv"),
    *_names("substitute", "pack_to_reshape padv2_to_pad splitv_to_split squeeze_to_reshape"),
    *_names("substitute", "strided_slice_to_reshape transpose_to_reshape"),
    *_names("forward", "reshape_to_unaryop transpose_op"),
    *_names("replace", "non_const_fc_with_batch_matmul with_fc_gelu_fc"),
)
