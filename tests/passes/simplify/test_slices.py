from circlepass.rewrite import op
from tests.support import (
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i8,
    op_counts,
    rewritten,
)

X = f32("x", 6, 6)


def columns(x, start, stop):
    return op.SLICE(x, [0, start], [-1, stop - start])


def test_shuffled_siblings_become_one_split():
    late = op.STRIDED_SLICE(X, [0, -2], [0, 0], [1, 1], end_mask=3)
    graph = op.TANH(late) * columns(X, 0, 2) - columns(X, 2, 4)
    assert_rewrites("slices_to_split", graph, ops=["SPLIT", "TANH", "MUL", "SUB"])


def test_uneven_int8_slices_become_split_v_only_on_request():
    x = i8("x", 2, 6, zero_point=7)
    graph = [columns(x, 1, 6), columns(x, 0, 1)]
    assert_rewrites("slices_to_split", graph, ops=["SPLIT_V"])
    assert op_counts(rewritten(None, graph)[0]) == {"SLICE": 2}


def test_many_slices_become_a_split_only_on_request():
    graph = [columns(X, at, at + 1) for at in range(6)]
    assert_rewrites("slices_to_split", graph, ops=["SPLIT"])
    assert op_counts(rewritten(None, graph)[0]) == {"SLICE": 6}


def test_scalar_gathers_become_unpack():
    x = f32("x", 2, 2, 2)
    graph = op.GATHER(x, 1, axis=1) - op.GATHER(x, 0, axis=1)
    assert_rewrites("slices_to_split", graph, ops=["UNPACK", "SUB"])


def test_gaps_overlaps_and_other_axes_stay():
    assert_declines("slices_to_split", [columns(X, 0, 2), columns(X, 3, 6)], "cover")
    assert_declines("slices_to_split", [columns(X, 0, 4), columns(X, 3, 6)], "cover")
    assert_no_match("slices_to_split", [columns(X, 0, 3), op.SLICE(X, [3, 0], [3, 6])])


def test_even_split_v_becomes_split():
    for x in (X, i8("x", 6, 6)):
        even = op.SPLIT_V(x, [3, -1], -1, num_splits=2).results()
        assert_rewrites("splitv_to_split", even, ops=["SPLIT"])


def test_uneven_split_v_stays():
    assert_declines("splitv_to_split", op.SPLIT_V(X, [2, 4], 1, num_splits=2).results(), "differ")
