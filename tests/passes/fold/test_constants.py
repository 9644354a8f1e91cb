import tracemalloc

import numpy as np
import pytest

from circlepass.ir import Buffer, TensorType, Value
from circlepass.ops.kernels import KERNELS
from circlepass.rewrite import build_graph, op
from tests.support import (
    assert_declines,
    assert_rewrites,
    f32,
    i8,
    op_counts,
    quantization,
    rewritten,
    scaled,
    weights,
)

A, B, IMAGE = weights(2, 3), weights(2, 3, seed=1), weights(1, 5, 4, 2)
WHOLE = np.array([[7, -7, 3], [-2, 5, 9]], np.int32)

FOLDABLE = {
    "arithmetic": op.RSQRT(op.SQUARE(op.SUB(A, B, fused_activation_function="RELU6")) + 1),
    "integer division": op.CAST(op.DIV(WHOLE, 2) + op.FLOOR_MOD(WHOLE, 4), out_data_type="FLOAT32"),
    "views": op.SQUEEZE(op.TRANSPOSE(op.RESHAPE(IMAGE, [5, 1, 8]), [2, 1, 0]), squeeze_dims=[1]),
    "gather": op.GATHER(A, [2, 0], axis=1),
    "gather_nd": op.GATHER_ND(A, [[1, 2], [0, 1]]),
    "split_v": op.SPLIT_V(A, [1, -1], 1, num_splits=2)[1],
    "pad": op.PADV2(A, [[1, 0], [0, 2]], 5.0),
    "mirror": op.MIRROR_PAD(A, [[1, 0], [0, 2]], mode="REFLECT"),
    "select": op.SELECT(np.array([True, False]), A, B),
    "one_hot": op.ONE_HOT([2, 0], 3, 1.0, -1.0, axis=0),
    "range": op.RANGE(1.0, 3.0, 0.5),
    "range that float64 would make longer": op.RANGE(0.0, 0.3, 0.1),
    "range that drifts": op.SIN(op.RANGE(1000.0, 1020.0, 0.1)),
    "offset from the end": op.STRIDED_SLICE(A, [-2, -1], [2, 1], [1, 1], offset=True),
    "mask": op.FILL([2, 3], -np.inf),
    "sparse_to_dense": op.SPARSE_TO_DENSE([[0, 1], [1, 2]], [2, 3], [4.0, 5.0], 1.0),
    "dense": op.FULLY_CONNECTED(A, weights(4, 3), weights(4), fused_activation_function="RELU"),
    "matmul": op.BATCH_MATMUL(A, B, adj_x=True),
    "conv": op.CONV_2D(IMAGE, weights(3, 2, 3, 2), weights(3), padding="SAME", stride_h=2),
    "depthwise": op.DEPTHWISE_CONV_2D(
        IMAGE, weights(1, 2, 2, 4), weights(4), padding="VALID", depth_multiplier=2,
        dilation_h_factor=2,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FOLDABLE)
def test_kernel_agrees_with_the_interpreter(name):
    assert_rewrites("fold_constants", op.ADD(f32("x", 1), FOLDABLE[name]), ops=["ADD"])


def test_budget_holds_and_can_be_raised():
    graph = op.ADD(f32("x", 1), op.TILE(A, [100, 1]))
    assert_declines("fold_constants", graph, "would grow")
    assert_rewrites("fold_constants:max_growth=4000", graph, ops=["ADD"])


def test_no_part_of_a_constant_is_folded_while_another_user_keeps_it():
    shared = Value.constant(weights(64, 64))
    half = f32("x", 32, 64) * op.SLICE(shared, [0, 0], [32, 64])
    assert_declines("fold_constants", [half, f32("y", 128, 64) * op.TILE(shared, [2, 1])], "grow")


def test_the_inner_tensors_of_one_expression_are_freed_before_the_next():
    x, table = f32("x", 2, 4), op.NEG(op.TILE(weights(4, 4), [128, 128]))  # 1 MB in each step
    slices = [x * op.SLICE(table, [row, 0], [2, 4]) for row in range(20)]
    tracemalloc.start()
    rewritten("fold_constants", sum(slices[1:], slices[0]), validate=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15 << 20


def test_a_shared_expression_is_computed_once(monkeypatch):
    tile, calls = KERNELS["TILE"], []
    monkeypatch.setitem(KERNELS, "TILE", lambda *operands: calls.append(1) or tile(*operands))
    x, table = f32("x", 2, 4), op.NEG(op.TILE(weights(4, 4), [64, 1]))
    assert_rewrites("fold_constants", [x * op.SLICE(table, [row, 0], [2, 4]) for row in range(5)])
    assert len(calls) == 1


def test_shared_weights_are_not_stored_twice():
    shared, x = Value.constant(weights(30, 30)), f32("x", 30, 30)
    assert_declines("fold_constants", op.MUL(x, shared) + op.TRANSPOSE(shared, [1, 0]), "grow")


def test_slices_that_use_up_their_weights_fold():
    shared, x = Value.constant(weights(60, 30)), f32("x", 30, 30)
    first, second = (op.SLICE(shared, [at, 0], [30, 30]) for at in (0, 30))
    assert_rewrites("fold_constants", op.MUL(x, first) + second, ops=["MUL", "ADD"])


@pytest.mark.parametrize(
    "stored",
    [
        Value.constant(A.astype(np.float16)),
        Value.constant(WHOLE.astype(np.int8), quant=quantization([0.5, 0.25], 0)),
    ],
)
def test_packed_weights_expand_only_on_request(stored):
    graph = op.ADD(f32("x", 1), op.DEQUANTIZE(stored))
    assert_declines("fold_constants", graph, "expand")
    assert_rewrites("fold_constants:expand_weights", graph, ops=["ADD"])
    moved = op.ADD(f32("x", 1), op.TRANSPOSE(op.DEQUANTIZE(stored), [1, 0]))
    assert_rewrites("fold_constants", moved, ops=["DEQUANTIZE", "ADD"])


def test_sparse_weights_expand_only_on_request():
    def indices(kind, *values):
        return (kind, (("values", values),)), (f"{kind}_type", "Int32Vector")

    rows = (("dense_size", 2),)
    columns = (
        *indices("array_indices", 0, 1, 1),
        *indices("array_segments", 0, 2, 3),
        ("format", "SPARSE_CSR"),
    )
    sparsity = (
        ("block_map", (1,)),
        ("dim_metadata", (rows, columns, (("dense_size", 2),))),
        ("traversal_order", (0, 1, 2)),
    )
    sparse = Value(TensorType("FLOAT32", (2, 4), sparsity=sparsity), data=Buffer(A.tobytes()))
    graph = op.ADD(f32("x", 1), op.DENSIFY(sparse))
    assert_declines("fold_constants", graph, "expand")
    assert_rewrites("fold_constants:expand_weights", graph, ops=["ADD"])


def test_quantised_constants_move_but_do_not_compute():
    stored = Value.constant(WHOLE.astype(np.int8), quant=quantization(0.1, 2))
    moved = scaled(op.ADD(i8("x", 3, 2), op.TRANSPOSE(stored, [1, 0])), 0.1)
    assert_rewrites("fold_constants", moved, ops=["ADD"])
    squared = scaled(op.MUL(stored, stored), 0.05)
    assert_declines("fold_constants", scaled(op.ADD(i8("x", 2, 3), squared), 0.1), "quantised")


def test_quantize_of_a_constant_folds():
    quantised = op.QUANTIZE(A * 9).typed(TensorType("INT8", (2, 3), quantization(0.1, 5)))
    assert_rewrites("fold_constants", scaled(op.ADD(i8("x", 2, 3), quantised), 0.2), ops=["ADD"])


def test_what_would_fail_at_run_time_stays():
    assert_declines("fold_constants", op.ADD(f32("x", 1), op.GATHER(A, [5], axis=0)), "computed")


def test_constant_if_takes_its_branch():
    def branch(name):
        x = f32("inner", 3)
        return build_graph([x], [op(name)(x)])

    x = f32("x", 3)
    chosen = op.IF(np.array([False]), x, then_branch=branch("NEG"), else_branch=branch("TANH"))
    result = assert_rewrites("fold_constants", chosen.typed(x.type))
    assert op_counts(result) == {"TANH": 1}


@pytest.mark.parametrize(
    ("term", "because"),
    [
        (op.CAST([300.0, -1.0], out_data_type="UINT8"), "cannot be computed"),
        (op.MAXIMUM(np.float32([np.nan, 1]), np.float32([1, np.nan])), "NaN"),
        (op.MUL(np.float32([np.inf, 1]), np.float32([2, 2])), "infinity"),
    ],
)
def test_what_runtimes_disagree_on_is_left_to_them(term, because):
    graph = op.CAST(term, out_data_type="FLOAT32") + f32("x", 2)
    assert_declines("fold_constants", graph, because)


def test_expression_is_priced_by_its_result():
    table = Value.constant(weights(64, 32))
    rows = [op.GATHER(table, np.arange(32) * 2 % (64 - i), axis=0) * (i + 2) for i in range(4)]
    graph = f32("x", 1) + (rows[0] + rows[1] + rows[2] + rows[3])
    assert_rewrites("fold_constants", graph, ops=["ADD"])


def test_low_rank_update_joins_its_weights():
    update = op.BATCH_MATMUL(weights(40, 2), weights(2, 40))
    graph = op.FULLY_CONNECTED(f32("x", 1, 40), update + weights(40, 40), None)
    assert_rewrites("fold_constants", graph, ops=["FULLY_CONNECTED"])


def test_large_part_stays_for_its_other_user():
    tiled = op.TILE(A, [100, 1])
    graph = [f32("x", 1) + tiled, f32("y", 1) + op.REDUCE_MAX(tiled, [0])]
    assert_rewrites("fold_constants", graph, ops=["TILE", "ADD", "ADD"])


def test_expression_keeps_a_last_bit_that_is_rounded_inside_it():
    whole = op.FLOOR(op.EXP(op.TILE(A, [100, 1])))
    graph = f32("x", 1) + op.REDUCE_MAX(whole, [0])
    assert_declines("fold_constants", graph, "rounded next, by FLOOR")


def test_packed_weights_are_no_part_of_an_expression():
    half = op.DEQUANTIZE(weights(40, 40).astype(np.float16))
    graph = f32("x", 1) + (half + op.TILE(weights(1, 40), [40, 1]))
    assert_declines("fold_constants", graph, "expand")
