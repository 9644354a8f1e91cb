"""Random graphs of what the fusions look for. Equal sizes let a wrong axis still fit."""

import os

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.pipeline.registry import builtin_passes
from circlepass.rewrite import op
from tests.support import as_model, assert_agrees, f32, reloaded, rewritten

SEEDS = range(int(os.environ.get("CIRCLEPASS_FUSE_SEEDS", 20)))
SIZE = 4


class Maker:
    """Each step takes a tensor of SIZE on all four axes, and gives another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.constants = {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def numbers(self, *shape):
        if shape not in self.constants or self.rng.random() < 0.8:
            signs = self.pick(1, self.rng.choice([-1, 1], shape))
            array = np.float32(self.rng.uniform(0.5, 1.5, shape) * signs)
            self.constants[shape] = Value.constant(array)
        return self.constants[shape]

    def operand(self):
        return self.numbers(*self.pick((), (SIZE,), (SIZE,), (SIZE, 1), (SIZE, 1, 1), (SIZE, SIZE)))

    def fused(self):
        return {"fused_activation_function": self.pick(*["NONE"] * 6, "RELU", "RELU6")}

    def affine(self, x):
        name = self.pick("ADD", "SUB", "MUL", "DIV")
        operands = [x, self.operand()][:: 1 if name == "DIV" else self.pick(1, -1)]
        return op(name)(*operands, **self.fused())

    def layer(self, x):
        kind, k, bias = self.pick(*range(5)), self.pick(1, 2, 3), self.numbers(SIZE)
        if kind == 0:
            matrix = self.numbers(SIZE, SIZE)
            return op.FULLY_CONNECTED(x, matrix, bias, keep_num_dims=True, **self.fused())
        if kind == 1:
            return op.BATCH_MATMUL(x, self.numbers(SIZE, SIZE), adj_y=self.pick(False, True))
        if kind == 2:
            return op.DEPTHWISE_CONV_2D(x, self.numbers(1, k, 3, SIZE), bias, **self.fused())
        if kind == 3:
            return op.CONV_2D(x, self.numbers(SIZE, k, k, SIZE), bias, **self.fused())
        before = int(self.rng.integers(k))
        padded = op.PAD(x, [(0, 0), (before, k - 1 - before), (1, 1), (0, 0)])
        return op.CONV_2D(padded, self.numbers(SIZE, k, 3, SIZE), bias, padding="VALID")

    def layout(self, x):
        # Always a TRANSPOSE first: LiteRT lets a MUL overwrite the view of a tensor still in use.
        x = op.TRANSPOSE(x, self.rng.permutation(4))
        if self.pick(True, False):
            return x
        inner = op.RESHAPE(x, self.pick([16, 4, 4], [4, 16, 4], [8, 2, 4, 4]))
        return op.RESHAPE(
            inner * self.numbers(SIZE, 1) if inner.shape[-2] == SIZE else inner, x.shape
        )

    def pool(self, x):
        name = self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        return op(name)(x, filter_width=2, filter_height=3, **self.fused())

    def activation(self, x):
        return self.pick(
            op.RELU(x),
            op.RELU_N1_TO_1(x),
            op.MINIMUM(x, 6),
            op.MAXIMUM(x, x * self.operand()),
            op.RELU(x) - op.RELU(-x) * self.operand(),
            x * op.RELU6(x + 3) * self.operand(),
        )

    def norm(self, x):
        axes = self.pick([3], [3], [1], [1, 2], [2, 3], [0, 2])

        def mean(y):  # now and then over another axis, or broadcast along one
            over = self.pick(*[axes] * 9, [2])
            return op.MEAN(y, over, keep_dims=self.pick(*[True] * 9, False))

        m = mean(x)
        square = self.pick(op.SQUARED_DIFFERENCE(x, m), op.SQUARE(x - m), x * x)
        s = op.RSQRT(mean(square) + 0.5)
        s = self.pick(s, s * self.operand())
        return self.pick(x * s + (self.operand() - m * s), (x - m) * s, x * s)

    def model(self):
        values = [op.SIN(f32("x", SIZE, SIZE, SIZE, SIZE)) * 3]
        steps = [self.affine] * 4 + [self.layer] * 3 + [self.layout] * 2
        for _ in range(10):
            x = self.pick(*[values[-1]] * 8, self.pick(*values))
            step = self.pick(*steps, self.pool, self.activation, self.norm, None)
            values.append(step(x) if step else op.ADD(x, self.pick(*values), **self.fused()))
        return as_model(list(dict.fromkeys([values[-1], self.pick(*values)])))


@pytest.mark.parametrize("seed", SEEDS)
def test_named_fusions_keep_the_results(seed):
    maker = Maker(seed)
    fusions = [
        each for each in builtin_passes() if ".fuse." in each.module and not each.approximate
    ]
    order = [fusions[index] for index in maker.rng.permutation(len(fusions))]
    model = maker.model()
    assert_agrees(rewritten(order, model)[1], model)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_default_pipeline_keeps_the_results_and_settles(seed):
    result, report = rewritten(None, Maker(seed).model())
    assert_agrees(report, result)
    assert not rewritten(None, reloaded(result), validate=False)[1].applied
