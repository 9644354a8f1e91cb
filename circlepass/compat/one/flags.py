"""ONE's flags, by when they run. Each is the name of a pass."""

from __future__ import annotations


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# They change the interface, and so need the model as it came.
FIRST = ("dynamic_batch_to_single_batch", "fuse_bcq")
# They make or find large patterns, before anything can eat the parts.
PATTERNS = _names("""
    resolve_customop_add resolve_customop_batchmatmul resolve_customop_matmul
    resolve_customop_max_pool_with_argmax resolve_customop_splitv resolve_former_customop
    replace_with_fc_gelu_fc
    fuse_gelu fuse_prelu fuse_instnorm fuse_rmsnorm fuse_rope
    unroll_unidirseqlstm
""")
LAYOUT = "convert_nchw_to_nhwc"
# None of these undoes another. At one operator they are tried in this order.
MAIN = _names("""
    fold_add_v2 fold_cast fold_densify fold_dequantize fold_dwconv fold_fully_connected fold_gather
    fold_mul fold_reshape fold_shape fold_sparse_to_dense fold_squeeze
    remove_duplicate_const remove_fakequant remove_gather_guard remove_qdq_for_mpo
    remove_quantdequant remove_redundant_quantize remove_redundant_reshape
    remove_redundant_transpose remove_unnecessary_add remove_unnecessary_cast
    remove_unnecessary_reshape remove_unnecessary_slice remove_unnecessary_strided_slice
    remove_unnecessary_split remove_unnecessary_transpose
    substitute_expand_dims_to_reshape substitute_pack_to_reshape substitute_padv2_to_pad
    substitute_splitv_to_split substitute_squeeze_to_reshape substitute_strided_slice_to_reshape
    substitute_transpose_to_reshape
    fuse_activation_function fuse_horizontal_fc_layers fuse_mean_with_mean fuse_rsqrt
    fuse_add_with_conv fuse_add_with_fully_connected fuse_add_with_tconv fuse_slice_with_tconv
    fuse_batchnorm_with_conv fuse_batchnorm_with_dwconv fuse_batchnorm_with_tconv fuse_mul_with_conv
    fuse_mul_with_div fuse_mul_with_fullyconnected fuse_mul_with_rmsnorm
    fuse_add_to_fullyconnected_bias fuse_mul_to_fullyconnected_weights fuse_transpose_with_mean
    make_batchnorm_gamma_positive
    fuse_preactivation_batchnorm
    transform_min_max_to_relu6 transform_min_relu_to_relu6 transform_sqrt_div_to_rsqrt_mul
    replace_sub_with_add replace_non_const_fc_with_batch_matmul
    decompose_hardswish decompose_softmax
    common_subexpression_elimination
""")
# These join the others once those have settled, since they take what a fusion would want.
LATE = (
    "forward_reshape_to_unaryop",
    "forward_transpose_op",
    "replace_cw_mul_add_with_depthwise_conv",
)
# Other flags would undo these, or could not read what they write.
LAST = ("expand_broadcast_const", "shuffle_weight_to_16x1float32")

NAMES = (*FIRST, *PATTERNS, LAYOUT, *MAIN, *LATE, *LAST)

O1 = _names("""
    fold_add_v2 fold_cast fold_densify fold_dequantize fold_dwconv fold_fully_connected fold_gather
    fold_mul fold_reshape fold_shape fold_sparse_to_dense fold_squeeze
    fuse_add_to_fullyconnected_bias fuse_add_with_conv fuse_mul_to_fullyconnected_weights
    fuse_mul_with_conv fuse_mul_with_div fuse_mul_with_fullyconnected
    fuse_add_with_tconv fuse_add_with_fully_connected fuse_activation_function fuse_instnorm
    fuse_prelu fuse_gelu fuse_rsqrt fuse_mean_with_mean fuse_transpose_with_mean
    fuse_slice_with_tconv fuse_horizontal_fc_layers fuse_batchnorm_with_conv
    fuse_batchnorm_with_dwconv fuse_batchnorm_with_tconv
    transform_min_max_to_relu6 transform_min_relu_to_relu6 transform_sqrt_div_to_rsqrt_mul
    remove_redundant_reshape remove_redundant_transpose remove_unnecessary_add
    remove_unnecessary_reshape remove_unnecessary_slice remove_unnecessary_strided_slice
    remove_unnecessary_split remove_unnecessary_cast remove_unnecessary_transpose
    common_subexpression_elimination
    resolve_customop_add resolve_customop_batchmatmul resolve_customop_matmul
    resolve_customop_max_pool_with_argmax resolve_customop_splitv
    substitute_pack_to_reshape substitute_padv2_to_pad substitute_splitv_to_split
    substitute_squeeze_to_reshape substitute_strided_slice_to_reshape
    substitute_transpose_to_reshape substitute_expand_dims_to_reshape
    forward_reshape_to_unaryop forward_transpose_op
    replace_non_const_fc_with_batch_matmul replace_with_fc_gelu_fc
""")
