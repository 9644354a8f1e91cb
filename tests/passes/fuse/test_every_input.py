"""Random elementwise graphs, run on the inputs where a rewrite that is nearly right goes wrong.

Nothing is validated here: the interpreter runs the original and the result on each graph's own
breakpoints and their neighbours, on zeros and on extremes. $CIRCLEPASS_EDGE_SEEDS asks for more.
"""

import os

import numpy as np
import pytest

from circlepass.formats import model_bytes
from circlepass.ir.copy import copy_model
from circlepass.ops.rounding import MAX_ADDEND
from circlepass.rewrite import op
from circlepass.validate import litert
from tests.passes.fuse.layers import computed
from tests.support import as_model, f32, rewritten, text

SEEDS = int(os.environ.get("CIRCLEPASS_EDGE_SEEDS", 400))
BATCHES = 4
ROUNDING = MAX_ADDEND * 2.0**-23  # what the largest addend that may follow a rewrite leaves of it
USUAL = (0.1, 1 / 6, 0.2, 0.5, 1, 1, 2, 3, 6, 127.5, 255, 65535)
EXTREMES = (0, 1e-30, 1e-12, 1e-6, 0.3, 1, 3, 6, 30, 255, 1e4, 1e9, 1e20, 1e30)
COMPARISONS = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")


class Maker:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.numbers = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low=-12, high=20):
        wild = 10.0 ** self.pick(self.rng.integers(low, high + 1), self.rng.uniform(low, high))
        size = self.pick(*USUAL) if self.rng.random() < 0.6 else wild
        self.numbers.append(size)
        return float(np.float32(size * self.pick(1, 1, -1)))

    def limit(self):
        return self.pick(0.0, self.number())

    def affine(self, x):
        name = self.pick("ADD", "SUB", "MUL", "DIV")
        operands = [x, self.number()][:: 1 if name == "DIV" else self.pick(1, -1)]
        activation = self.pick(*["NONE"] * 8, "RELU", "RELU6")
        return op(name)(*operands, fused_activation_function=activation)

    def epsilon(self, x):
        tiny = 10.0 ** self.rng.integers(-12, -3)
        self.numbers.append(tiny)
        floored = op.SELECT_V2(op.GREATER(x, tiny), x, tiny)
        guarded = self.pick(op.ADD(x, tiny), op.SUB(1, x) + tiny, op.MAXIMUM(x, tiny), floored)
        return self.pick(op.LOG(guarded), 1 / guarded, 1 / op.SQRT(guarded), guarded / tiny)

    def clamp(self, x):
        bounded = op(self.pick("MINIMUM", "MAXIMUM"))(x, self.pick(0, 6, 1, -1, self.number()))
        return self.pick(bounded, bounded, op.RELU(x), op.RELU6(x), op.RELU_N1_TO_1(x))

    def select(self, x):
        tested = self.pick(x, x, x, op.ABS(op.SUB(x, self.number())))
        condition = op(self.pick(*COMPARISONS))(tested, self.limit())
        other = self.pick(self.limit(), op.MUL(x, self.number()))
        return op.SELECT_V2(condition, *[x, other][:: self.pick(1, -1)])

    def activation(self, x):
        slope, three = self.pick(0.2, self.number()), self.pick(3, 3, self.number())
        return self.pick(
            op.MAXIMUM(x, op.MUL(x, slope)),
            op.RELU(x) - op.RELU(op.NEG(x)) * slope,
            op.RELU(x) + (x - op.ABS(x)) * slope,
            op.RELU(self.select(x)),
            op.RELU6(op.ADD(x, three)) * x / 6,
            op.RELU_0_TO_1(op.DIV(x, 6) + 0.5) * self.pick(x, self.clamp(x), self.select(x)),
        )

    def unary(self, x):
        return op(self.pick("FLOOR", "ROUND", "SIGN", "ABS", "NEG", "LOGISTIC", "TANH"))(x)

    def graph(self):
        values = [f32("x", -1)]
        steps = [self.affine] * 5 + [self.clamp, self.select, self.activation] * 2
        for _ in range(self.rng.integers(2, 7)):
            step = self.pick(*steps, self.epsilon, self.unary, None)
            x = values[-1]
            values.append(
                step(x) if step else op(self.pick("ADD", "MAXIMUM"))(x, self.pick(*values))
            )
        return values[-1]

    def inputs(self):
        """The graph's constants, and where one step maps a number onto another constant."""
        own = np.array(self.numbers)
        pairs = [combine.outer(own, own).ravel() for combine in (np.add, np.subtract, np.divide)]
        sizes = np.concatenate([EXTREMES, own, *pairs])
        points = np.float32(np.unique([sizes, -sizes]).clip(-1e30, 1e30))
        beside = [np.nextafter(points[points != 0], np.float32(end)) for end in (-np.inf, np.inf)]
        return np.concatenate([points, *beside])


def overflows(model, x):
    """Where a tensor inside the model reaches the end of float32, on which runtimes disagree."""
    exposed = copy_model(model)
    exposed.main.set_outputs(node.output for node in exposed.main.nodes)
    (tensors,) = litert.run(model_bytes(exposed), [(None, {0: x})], delegated=False)
    return np.any([np.abs(each) >= np.finfo(np.float32).max for each in tensors.values()], axis=0)


def differences(seed):
    maker = Maker(seed)
    original = as_model(maker.graph())
    result, report = rewritten(None, original, validate=False)
    if not report.applied:
        return None
    x = maker.inputs()
    expected, found = computed(original, x), computed(result, x)
    wrong = ~np.isclose(found, expected, rtol=1e-4, atol=ROUNDING)
    wrong &= np.isfinite(expected) & ~overflows(original, x)
    rows = np.stack([x, expected, found], axis=1)[wrong]
    return f"seed {seed}\n{text(original)}\n{text(result)}\n{rows[:3]}" if wrong.any() else None


@pytest.mark.parametrize("batch", range(BATCHES))
def test_no_result_differs(batch):
    failures = [found for seed in range(batch, SEEDS, BATCHES) if (found := differences(seed))]
    assert not failures, "\n\n".join(failures[:5])
