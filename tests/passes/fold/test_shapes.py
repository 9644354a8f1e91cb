from circlepass.ir import TensorType
from circlepass.passes.fold.shapes import refine_outputs
from circlepass.rewrite import Context, build_graph, op
from tests.support import (
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i32,
    model_of,
    rewritten,
)


def dim(x, axis):
    return op.STRIDED_SLICE(op.SHAPE(x), [axis], [axis + 1], [1], shrink_axis_mask=1)


def vague(term):
    return term.typed(TensorType("FLOAT32", (-1,) * term.type.rank))


def loop(x, step):
    """Three times `state = step(state)`, with the state's sizes stated as open."""
    count, state = i32("count"), f32("state", -1, -1)
    body = build_graph([count, state], [op.ADD(count, 1), vague(step(state))])
    count, state = i32("count"), f32("state", -1, -1)
    cond = build_graph([count, state], [op.LESS(count, 3)])
    return op.WHILE(0, x, cond=cond, body=body)[1]


def body_of(model):
    return next(node for node in model.main.nodes if node.op == "WHILE").options["body"]


def test_open_dimensions_are_refined_but_outputs_stay():
    graph = vague(op.NEG(vague(op.TANH(f32("x", -1, 3)))))
    result = assert_rewrites("infer_types", graph)
    assert [node.output.shape for node in result.main.nodes] == [(-1, 3), (-1, -1)]
    refine_outputs(Context(result))
    assert result.main.outputs[0].shape == (-1, 3)


def test_unknown_rank_is_refined():
    inner = op.TANH(f32("x", 2, 3)).typed(TensorType("FLOAT32", (), ranked=False))
    result = assert_rewrites("infer_types", op.NEG(inner).typed(TensorType("FLOAT32", (2, 3))))
    assert result.main.nodes[0].output.shape == (2, 3)


def test_known_shapes_need_nothing():
    assert_no_match("infer_types", op.TANH(f32("x", -1, 3)))


def test_operands_that_do_not_fit_give_no_type():
    misfit = op.RESHAPE(f32("x", 2, 3), [4, 2]).typed(f32("", 4, 2).type)
    assert_declines("infer_types", misfit, "cannot be reshaped")


def test_loop_state_that_keeps_its_shape_becomes_static():
    result = assert_rewrites("infer_types", op.NEG(loop(f32("x", 2, 3), op.TANH)))
    assert body_of(result).inputs[1].shape == (2, 3)


def test_loop_state_that_grows_stays_open_where_it_grows():
    grown = loop(f32("x", 2, 3), lambda state: op.CONCATENATION(state, state, axis=0))
    result = assert_rewrites("infer_types,fold_shapes", [op.NEG(grown), op.SHAPE(grown)])
    assert body_of(result).inputs[1].shape == (-1, 3)
    assert "SHAPE" in [node.op for node in result.main.nodes]


def test_body_with_two_callers_takes_the_shape_of_neither():
    first = loop(f32("x", 2, 3), op.TANH)
    # LiteRT cannot run one body at two sizes.
    second = op.WHILE(0, f32("y", 2, 3), **first.source.options)[1]
    result, report = rewritten("infer_types", [op.NEG(first), op.NEG(second)])
    assert report.validation.equal and body_of(result).inputs[1].shape == (-1, -1)


def test_size_that_the_data_decides_is_not_taken_from_the_file():
    found = op.WHERE(op.GREATER(f32("x", 8), 0)).typed(TensorType("INT64", (1, 1)))
    assert_declines("fold_shapes", op.ADD(dim(op.NEG(found), 0), i32("y")), "run time")


def test_static_shape_arithmetic_folds():
    x = f32("x", 2, 3, 4)
    graph = op.RESHAPE(x, op.PACK(dim(x, 0) * dim(x, 1), dim(x, 2), axis=0))
    assert_rewrites("fold_shapes", graph, ops=["RESHAPE"])


def test_one_open_dimension_becomes_minus_one():
    x = f32("x", -1, 3, 4)
    graph = op.RESHAPE(x, op.PACK(dim(x, 0), dim(x, 1) * dim(x, 2), axis=0))
    result = assert_rewrites("fold_shapes", graph, ops=["RESHAPE"])
    assert result.main.nodes[0].input(1).array.tolist() == [-1, 12]


def test_known_dimension_of_an_open_tensor_folds():
    assert_rewrites("fold_shapes", op.ADD(dim(f32("x", -1, 3), 1), i32("y")), ops=["ADD"])


def test_two_open_dimensions_stay_computed():
    x = f32("x", -1, -1, 4)
    graph = op.RESHAPE(x, op.PACK(dim(x, 1), dim(x, 0), 4, axis=0))
    assert_declines("fold_shapes", model_of(graph), "open")


def test_branches_that_differ_in_shape_overrule_the_stated_one():
    x, a, b = (f32(name, 2, 3) for name in "xab")
    same = build_graph([a], [op.SIN(a)])
    longer = build_graph([b], [op.CONCATENATION(b, b, axis=0)])
    chosen = op.IF(op.LESS(f32("y"), 0), x, then_branch=same, else_branch=longer).typed(x.type)
    assert_declines("fold_shapes", op.SHAPE(chosen), "run time")


def test_arithmetic_folds_beside_an_open_number():
    sizes = op.SHAPE(f32("x", -1, 3)) * 2
    totals = op.SUM(op.PACK(sizes, sizes, axis=0), [0])
    result = assert_rewrites("fold_shapes", op.ADD(op.GATHER(totals, 1), i32("y")), ops=["ADD"])
    assert result.main.nodes[0].input(0).array == 12
    assert_declines("fold_shapes", op.ADD(op.GATHER(totals, 0), i32("y")), "run time")
