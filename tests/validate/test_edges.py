"""Generated inputs reach zeros, breakpoints, saturation and other sizes."""

import pytest

import circlepass
from circlepass.formats import model_bytes
from circlepass.rewrite import build_graph, op, rule
from circlepass.validate import runnable, traits
from circlepass.validate.breakpoints import breakpoints
from tests.support import f32, i32, model_of, weights
from tests.validate.subjects import dense, vendor, verdict, with_signatures

X = f32("x", 2, 32)


def compare(a, b, **options):
    return circlepass.compare(model_bytes(model_of(a)), model_bytes(model_of(b)), **options)


def without(sentinel):
    return op.SELECT_V2(op.LESS(op.ABS(op.SUB(X, sentinel)), 0.5), 0.0, X)


@pytest.fixture(params=["light", "heavy"])
def weight(request, monkeypatch):
    if request.param == "heavy":
        monkeypatch.setattr(traits, "work", lambda _: 1 << 40)


def test_breakpoints_are_carried_back_to_the_input():
    model = model_of(op.RELU6(op.SUB(3.0, op.RESHAPE(op.MUL(without(100.0), 2.0), [-1]))))
    found = breakpoints(model.main)[model.main.inputs[0]]
    assert sorted(found) == [-1.5, 1.5, 99.5, 100.0, 100.5]


@pytest.mark.parametrize(
    ("right", "wrong", "where"),
    [
        (without(65535.0), op.MUL(X, 1.0), "breakpoint"),
        (op.SELECT_V2(op.LESS(X, 1e19), X, 0.0), op.MUL(X, 1.0), "breakpoint"),
        (op.SELECT_V2(op.GREATER(X, 2.5), X, 0.0), op.SELECT_V2(op.LESS(X, 2.5), 0.0, X), "break"),
        (op.LOG(op.MAXIMUM(op.EXP(X) - 1.0, -2.0) + 2.0), op.LOG(op.EXP(X) + 1.0), None),
        (op.LOG(1.0 - op.LOGISTIC(X) + 1e-9), op.LOG(1.0 - op.LOGISTIC(X)), "saturating"),
        (op.DIV(X, op.SUM(op.ABS(X), [0, 1]) + 1e-9), op.DIV(X, op.SUM(op.ABS(X), [0, 1])), "zero"),
    ],
    ids=["sentinel", "fill", "tie", "equal", "saturated", "zeros"],
)
def test_a_fault_at_an_edge_shows(weight, right, wrong, where):
    found = compare(right, wrong)
    assert found.equal if where is None else where in found.reason and not found.equal


def test_a_clamp_that_no_other_input_reaches_is_tried_from_beyond(weight):
    assert "between its breakpoints" in compare(op.MINIMUM(X, 3e7), op.MUL(X, 1.0)).reason


def test_a_large_breakpoint_sets_no_scale_for_a_small_one(weight):
    right, wrong = (op.MINIMUM(y, 1e19) for y in (without(-999.0), X))
    assert "-99" in compare(right, wrong).reason


def test_the_batch_is_resized(weight):
    x = f32("x", 1, 4, 3)
    assert "resized to [2, 4, 3]" in compare(op.MEAN(x, [0]), op.SUM(x, [0])).reason


def test_an_integer_input_gets_the_number_that_it_is_compared_with():
    ids = i32("ids", 40)
    assert "7777" in compare(op.SELECT_V2(op.EQUAL(ids, 7777), 0, ids), op.ADD(ids, 0)).reason


def test_a_select_that_scrubs_nan_is_checked_on_nan():
    @rule(lambda x: op.SELECT_V2(op.GREATER(x, 0), x, 0))
    def multiply(x):
        return op.CAST(op.GREATER(x, 0.0), out_data_type="FLOAT32") * x

    assert (
        "NaN" in verdict(multiply, vendor(op.SELECT_V2(op.GREATER(X, 0.0), X, 0.0))).fault.problem
    )


def test_an_edge_at_which_the_original_overflows_binds_nothing():
    power = op.EXP(op.MUL(X, 2.0))
    assert compare(op.DIV(power, power + 1.0), op.LOGISTIC(op.MUL(X, 2.0))).equal


def test_an_edge_at_which_the_original_never_ends_is_given_up():
    a, b = f32("a", 1), f32("b", 1)
    cond = build_graph([a], [op.LESS(op.ABS(a), 100.0)])
    doubled = op.WHILE(f32("x", 1), cond=cond, body=build_graph([b], [op.MUL(b, 2.0)]))
    assert compare(doubled, doubled, timeout=0.5, fixed_sizes=True).equal


def test_a_fault_at_another_size_shows_unless_sizes_are_fixed(weight):
    x = f32("x", 1, 4, 2)
    total, same = op.SLICE(x, [0, 0, 0], [1, 4, 2]), op.MUL(x, 1.0)
    assert "an input resized to" in compare(total, same).reason
    assert compare(total, same, fixed_sizes=True).equal


def test_a_size_that_the_original_refuses_binds_nothing(weight):
    x = f32("x", 1, 4)
    assert compare(op.ABS(op.RESHAPE(x, [2, 2])), op.RESHAPE(op.ABS(x), [2, -1])).equal


def test_loads_do_not_grow_with_the_number_of_signatures(monkeypatch):
    loads, attempt = [], runnable._attempt
    monkeypatch.setattr(runnable, "_attempt", lambda *a: loads.append(1) or attempt(*a))

    def count(signatures):
        model = with_signatures(**{f"s{i}": lambda x: dense(x, 2) for i in range(signatures)})
        loads.clear()
        assert circlepass.compare(model_bytes(model), model_bytes(model)).equal
        return len(loads)

    assert count(2) == count(20)


def test_an_overflow_that_the_builtin_kernels_disguise_is_no_difference():
    twice = op.EXP(X) * 0.5 * 0.5
    assert compare(twice, op.EXP(X) * 0.25).status == "validated"
    assert compare(twice, op.EXP(X) * 0.26).status == "outputs differ"


def test_a_norm_may_magnify_its_rounding_at_zeros_but_keeps_its_epsilon():
    def norm(mean, epsilon):
        x = f32("x", 4, 999) + weights(4, 1) * 10
        d = x - mean(x)
        return d * op.RSQRT(op.MEAN(op.SQUARE(d), 1, keep_dims=True) + epsilon)

    def exact(x):
        return op.MEAN(x, 1, keep_dims=True)

    def summed(x):
        return op.SUM(x * (1 / 999), 1, keep_dims=True)

    assert compare(norm(exact, 1e-5), norm(summed, 1e-5), fixed_sizes=True).equal
    assert not compare(norm(exact, 1e-5), norm(exact, 0.0), fixed_sizes=True).equal


def test_a_number_that_only_the_clamp_saves_still_binds():
    e = op.EXP(X)
    assert compare((e - 1) / (e + 1), e / (e + 1) - 1 / (e + 1)).status == "outputs differ"
