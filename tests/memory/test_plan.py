"""Offline plans, the check that guards them, and the estimate of the arena."""

import struct

import numpy as np
import pytest

from circlepass.formats import read_model
from circlepass.formats.metadata import OFFLINE_PLAN
from circlepass.formats.writer import bytes_with_metadata, tensors_in_order
from circlepass.memory.arena import estimated_arena
from circlepass.memory.kernels import multiplications
from circlepass.memory.lifetimes import Timeline
from circlepass.memory.order import best_order, with_operators
from circlepass.memory.plan import fault_of, stored_plan, used_bytes, with_plan
from circlepass.rewrite import op
from circlepass.targets.micro.arena import arena_of, least_size
from circlepass.targets.micro.results import are_identical
from tests.support import MODELS, ROOT, as_model, f32, needs_micro, weights

X, SIZE = f32("x", 1, 8, 32), 1024
LOOP = ROOT / "docs" / "examples" / "gestures.tflite"


def rows(x, first, count):
    return op.SLICE(x, [0, first, 0], [1, count, 32])


def peak(model):
    return max(used_bytes(Timeline.of(model), stored_plan(model) or {}))


def graphs():
    a = op.TANH(X)
    halves = op.TANH(rows(X, 0, 4)), op.ABS(rows(X, 4, 4))
    return {
        "a chain": (op.RELU(op.RESHAPE(a * 2, [256])), 1),
        "halves": (op.CONCATENATION(*halves, axis=1), 1.5),
        "an operand that is read later": (op.LOGISTIC(a) + a, 2),
        "a view that is read later": ([op.LOGISTIC(a), op.ABS(op.RESHAPE(a, [256]))], 2),
        "an operand that is an output": ([a, op.ABS(a)], 2),
        "rows that overlap": (rows(a, 0, 6) + rows(a, 2, 6), 1.75),
        "one part twice": (op.CONCATENATION(a, a, axis=1), 2),
        "a broadcast operand": (a * rows(a, 0, 1), 1.125),
        "columns": (op.CONCATENATION(a, X, axis=2), 4),
    }


@pytest.mark.parametrize("name", graphs())
def test_a_plan_shares_only_what_it_may(name):
    outputs, tensors = graphs()[name]
    model = as_model(outputs)
    planned = with_plan(model)
    assert peak(planned) == tensors * SIZE
    assert are_identical(model, planned, 0, None) is not False


def with_addresses(model, *addresses):
    """Of the tensors that are not constant, in the order in which they are written."""
    plan = dict(zip(Timeline.of(model).spans, addresses, strict=True))
    words = [plan.get(value, -1) for value in tensors_in_order(model)]
    data = struct.pack(f"<{3 + len(words)}i", 1, 0, len(words), *words)
    return read_model(bytes_with_metadata(model, OFFLINE_PLAN, data))


@pytest.mark.parametrize(
    ("outputs", "addresses", "fault"),
    [
        (op.TANH(X), (0, 0), ""),
        (op.TANH(X), (0, 16), "overwrites"),
        (op.TANH(X), (0, SIZE + 4), "not aligned"),
        (op.TANH(X) + X, (0, 0, SIZE), "overwrites"),
        ([op.TANH(X), X], (0, 0), "overwrites"),
        (op.SOFTMAX(X), (0, 0), "overwrites"),
        (op.TRANSPOSE(X, [0, 2, 1]), (0, 0), "overwrites"),
        (X + f32("y", 1, 8, 32), (0, SIZE - 16, 2 * SIZE), "overwrites"),
        (rows(X, 4, 4), (0, 512), ""),
        (rows(X, 4, 4), (0, 256), "overwrites"),
        (op.CONCATENATION(X, op.TANH(X), axis=1), (0, SIZE, 0), ""),
        (op.CONCATENATION(X, op.TANH(X), axis=1), (SIZE, 0, 0), "overwrites"),
        (op.CONCATENATION(X, op.TANH(X), axis=2), (0, SIZE, 0), "overwrites"),
    ],
)
def test_the_check_finds_each_write_over_a_live_tensor(outputs, addresses, fault):
    found = fault_of(with_addresses(as_model(outputs), *addresses))
    assert fault in found and bool(found) == bool(fault)


@needs_micro
def test_the_wheel_shows_a_wrong_plan():
    model = as_model(op.TANH(X) + X)
    assert are_identical(model, with_addresses(model, 0, 0, SIZE), 0, None) is False


@needs_micro
@pytest.mark.parametrize("path", [LOOP, MODELS / "recurrent" / "keras3_lstm_unrolled.tflite"])
def test_loops_are_planned_and_estimated(path):
    model = read_model(path)
    for each in (model, with_plan(model)):
        size, is_measured = arena_of(each)
        assert is_measured and estimated_arena(each) == pytest.approx(size, rel=0.15)
    assert are_identical(model, each, 0, None) is True


@pytest.mark.parametrize("guess", [16, 9_984, 10_000, 10_016, 800_000])
def test_the_least_size_is_found_from_any_guess(guess):
    found = least_size(lambda size: size >= 10_000, guess, 1 << 20)
    assert 10_000 <= found <= 10_000 + max(16, guess // 400)


def test_a_branch_is_finished_before_the_next_starts():
    wide = [op.FULLY_CONNECTED(X, weights(256, 32, seed=i)) for i in range(3)]
    model = as_model([op.FULLY_CONNECTED(each, weights(4, 256)) for each in wide])
    model.main.reorder(sorted(model.main.nodes, key=lambda node: -node.output.shape[-1]))
    ordered = with_operators(model, best_order(model.main))
    assert peak(ordered) < 10 * SIZE < 24 * SIZE < peak(model)


def test_multiplications_count_each_step_of_a_loop():
    step = 96 * 6 + 96 * 32 + 3 * 32
    assert multiplications(read_model(LOOP).main.nodes) == 128 * step + 4 * 32
    image = op.CONV_2D(f32("x", 1, 6, 6, 2), weights(4, 3, 3, 2), np.zeros(4, np.float32))
    assert multiplications(as_model(image).main.nodes) == 6 * 6 * 4 * 18
