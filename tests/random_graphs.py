"""Seeded random graphs, rich in what trips rewrites up.

Sizes are often equal, so that a wrong axis still fits; constants are shared; activations are
fused; operands broadcast; and intermediates get second users or become outputs.
"""

import math
import random

import numpy as np

from circlepass.errors import InternalError
from circlepass.ir import Value
from circlepass.rewrite import op
from tests.support import f32, i8, model_of, quantization, scaled

ACTIVATIONS = ["NONE", "NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
MAX_SIZE = 4000


class UnfitError(Exception):
    """The chosen operator does not apply to the chosen tensor."""


def need(condition):
    if not condition:
        raise UnfitError


def random_model(seed, kind="float"):
    """`kind` is "float", "int8", "open" for floats with an open batch, or "sized" for floats with
    many operators that do nothing or little at just the stated size."""
    return Grower(seed, kind).model()


class Grower:
    def __init__(self, seed, kind):
        self.random = random.Random(f"{seed} {kind}")
        self.numbers = np.random.default_rng(seed)
        self.is_int8 = kind == "int8"
        self.is_sized = kind == "sized"
        sizes = self.random.choice([[2], [3], [4], [1, 2, 3, 4], [1, 2, 4, 6]])
        shape = [self.random.choice(sizes) for _ in range(self.random.choice([2, 3, 4, 4]))]
        shape[0] = -1 if kind == "open" else shape[0]
        self.pool = [i8("x", *shape, zero_point=3) if self.is_int8 else f32("x", *shape)]
        self.constants = {}
        self.orders = []

    def model(self):
        growers = [self.transpose] * 5 + [self.reshape] * 3 + [self.binary] * 4
        growers += [self.unary, self.unary, self.reduce, self.pad, self.slice, self.split]
        growers += [self.concatenate, self.unit_axis, self.gather, self.dense, self.convolve]
        growers += [self.softmax, self.matmul, self.pack, self.tile, self.reverse]
        growers += (
            [self.window, self.window, self.whole, self.count, self.flatten] * 4 * self.is_sized
        )
        count = self.random.randint(4, 14)
        while len(self.pool) <= count:
            x = self.pool[-1] if self.random.random() < 0.8 else self.random.choice(self.pool)
            try:
                term = self.random.choice(growers)(x)
                need(1 <= term.type.rank <= 5 and 0 not in term.shape)
                need(abs(math.prod(term.shape)) <= MAX_SIZE and term.type.unknown_dims <= 1)
            except (UnfitError, InternalError):
                continue
            self.pool.append(term)
        extra = [term for term in self.pool[1:-1] if self.random.random() < 0.12]
        return model_of(self.pool[-1], *extra)

    def axis(self, x, static=True):
        axis = self.random.randrange(x.type.rank)
        need(not static or x.shape[axis] != -1)
        return axis

    def spelled(self, axis, x):
        return axis - x.type.rank * self.random.randrange(2)

    def constant(self, shape, zero_point=2):
        key = tuple(shape), zero_point
        if key not in self.constants or self.random.random() < 0.5:
            array = self.numbers.standard_normal(shape).astype(np.float32)
            if self.random.random() < 0.1:
                array = np.full(shape, self.random.randrange(2), np.float32)
            quant = quantization(0.03, zero_point) if self.is_int8 else None
            stored = np.rint(array / 0.03 + zero_point).clip(-127, 127).astype(np.int8)
            self.constants[key] = Value.constant(stored if quant else array, quant=quant)
        return self.constants[key]

    def computed(self, term):
        if not self.is_int8:
            return term
        return scaled(term, self.random.choice([0.05, 0.08]), self.random.choice([3, -5]))

    def activation(self):
        return {"fused_activation_function": self.random.choice(ACTIVATIONS)}

    def transpose(self, x):
        undoing = [order for order in self.orders if len(order) == x.type.rank]
        if undoing and self.random.random() < 0.6:
            return op.TRANSPOSE(x, np.argsort(undoing[-1]).tolist())
        self.orders.append(self.random.sample(range(x.type.rank), x.type.rank))
        return op.TRANSPOSE(x, self.orders[-1])

    def reshape(self, x):
        size = math.prod(x.shape)
        earlier = [term.shape for term in self.pool if math.prod(term.shape) == size]
        if self.random.random() < 0.5:
            return op.RESHAPE(x, list(self.random.choice(earlier)))
        dims = [1] * self.random.randint(1, 5)
        for prime in (2, 3, 5, 7):
            while size % prime == 0:
                dims[self.random.randrange(len(dims))] *= prime
                size //= prime
        dims[0] = -1 if size < 0 else dims[0] * size
        return op.RESHAPE(x, dims)

    def unit_axis(self, x):
        if 1 in x.shape and self.random.random() < 0.5:
            return op.SQUEEZE(x, squeeze_dims=[x.shape.index(1)])
        return op.EXPAND_DIMS(x, self.random.randint(0, x.type.rank))

    def unary(self, x):
        names = ["RELU", "RELU6"] + ([] if self.is_int8 else ["TANH", "NEG", "ABS", "LOGISTIC"])
        return self.computed(op(self.random.choice(names))(x))

    def binary(self, x):
        need(x.type.rank <= 4)
        if self.random.random() < 0.5:
            y = self.random.choice(self.pool)
            need(y.type.rank <= 4)
            pairs = zip(x.shape[::-1], y.shape[::-1])
            need(all(a == b or 1 in (a, b) for a, b in pairs))
            need(x.type.is_static or y.type.is_static or math.prod(x.shape) == math.prod(y.shape))
        else:
            dims = [self.random.choice([1, abs(dim)]) for dim in x.shape]
            y = self.constant(dims[self.random.randint(0, len(dims)) :])
        operands = self.random.sample([x, y], 2)
        name = self.random.choice(["ADD", "SUB", "MUL"] + ["MAXIMUM"] * (not self.is_int8))
        return self.computed(
            op(name)(*operands, **({} if name == "MAXIMUM" else self.activation()))
        )

    def reduce(self, x):
        axes = [self.spelled(self.axis(x, False), x) for _ in range(self.random.randint(1, 2))]
        name = self.random.choice(["MEAN", "SUM", "REDUCE_MAX"])
        term = op(name)(x, axes, keep_dims=self.random.random() < 0.6)
        return term.typed(term.type._replace(quant=x.type.quant))

    def pad(self, x):
        need(x.type.rank <= 4)
        amounts = [
            [self.random.choice([0, 0, 0, 1, 2]) * (dim > 0) for _ in "ab"] for dim in x.shape
        ]
        return op.PAD(x, amounts)

    def slice(self, x):
        axis, rank = self.axis(x), x.type.rank
        start = self.random.randrange(x.shape[axis])
        stop = self.random.randint(start + 1, x.shape[axis])
        return self.cut(x, axis, start, stop, self.random.choice([1, 1, 2, -1]), rank > 1)

    def cut(self, x, axis, start, stop, step=1, may_shrink=False):
        rank = x.type.rank
        begin, end, strides = [0] * rank, [-1] * rank, [1] * rank
        if step == 1 and self.random.random() < 0.5:
            begin[axis], end[axis] = start, stop - start
            return op.SLICE(x, begin, end)
        begin[axis], end[axis] = (start, stop) if step > 0 else (stop - 1, start)
        strides[axis], others = step, (1 << rank) - 1 - (1 << axis)
        shrink = (may_shrink and step == 1 and self.random.random() < 0.4) << axis
        return op.STRIDED_SLICE(
            x, begin, end, strides, begin_mask=others, end_mask=others, shrink_axis_mask=shrink
        )

    def split(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        need(size > 1)
        at = self.random.choice([size // 2, self.random.randrange(1, size)])
        if self.random.random() < 0.5:
            parts = [self.cut(x, axis, 0, at), self.cut(x, axis, at, size)]
        elif 2 * at == size and self.random.random() < 0.7:
            parts = op.SPLIT(self.spelled(axis, x), x, num_splits=2).results()
        else:
            parts = op.SPLIT_V(x, [at, -1], axis, num_splits=2).results()
        self.random.shuffle(parts)
        self.pool.append(parts[0])
        return parts[1]

    def concatenate(self, x):
        axis = self.axis(x)

        def rest(term):
            return term.shape[:axis], term.shape[axis + 1 :], term.type.rank, term.type.quant

        fitting = [y for y in self.pool if rest(y) == rest(x) and y.shape[axis] > 0]
        need(x.type.is_static or all(y.shape[0] == -1 for y in fitting))
        parts = self.random.sample([x, self.random.choice(fitting)], 2)
        return op.CONCATENATION(*parts, axis=self.spelled(axis, x))

    def pack(self, x):
        axis = self.axis(x)
        need(x.type.rank > 1)
        parts = op.UNPACK(x, axis=axis, num=x.shape[axis]).results()
        parts = parts[:: self.random.choice([1, 1, -1])]
        return op.PACK(*parts, axis=self.axis(x, False))

    def gather(self, x):
        axis = self.axis(x)
        indices = self.random.choices(range(x.shape[axis]), k=self.random.randint(1, 4))
        return op.GATHER(x, self.random.choice([indices, indices[0]]), axis=axis)

    def tile(self, x):
        axis = self.axis(x)
        return op.TILE(x, [1 + (other == axis) for other in range(x.type.rank)])

    def reverse(self, x):
        return op.REVERSE_V2(x, [self.axis(x, False)])

    def softmax(self, x):
        need(x.type.rank <= 4)
        return scaled(op.SOFTMAX(x), 1 / 256, -128) if self.is_int8 else op.SOFTMAX(x)

    def bias(self, x, units):
        if not self.is_int8:
            return self.constant([units])
        stored = self.numbers.integers(-500, 500, units).astype(np.int32)
        return Value.constant(stored, quant=quantization(x.type.quant.scale[0] * 0.03))

    def dense(self, x):
        need(x.shape[-1] > 0 and x.type.rank > 1)
        units, keep = self.random.choice([x.shape[-1], 3]), self.random.random() < 0.5
        operands = x, self.constant([units, x.shape[-1]], 0), self.bias(x, units)
        return self.computed(op.FULLY_CONNECTED(*operands, keep_num_dims=keep, **self.activation()))

    def convolve(self, x):
        need(x.type.rank == 4 and -1 not in x.shape[1:])
        units = self.random.choice([x.shape[-1], 3])
        kernel = [self.random.randint(1, min(3, dim)) for dim in x.shape[1:3]]
        operands = x, self.constant([units, *kernel, x.shape[-1]], 0), self.bias(x, units)
        padding = self.random.choice(["SAME", "VALID"])
        return self.computed(op.CONV_2D(*operands, padding=padding, **self.activation()))

    def window(self, x):
        """A PAD that may amount to SAME, and then a strided convolution or a pool."""
        need(x.type.rank == 4)
        margins = self.random.choice([(0, 0), (0, 1), (1, 1)])
        x = op.PAD(x, [(0, 0), margins, margins, (0, 0)]) if any(margins) else x
        stride = self.random.randint(1, 2)
        options = {"padding": "VALID", "stride_h": stride, "stride_w": stride}
        height, width = self.random.choice([(3, 3), (2, 2), x.shape[1:3]])
        if self.random.random() < 0.6:
            filters = self.constant([3, height, width, x.shape[-1]])
            term = op.CONV_2D(x, filters, self.bias(x, 3), **options)
        else:
            pool = op(self.random.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]))
            term = pool(x, filter_height=height, filter_width=width, **options)
        need(min(term.shape) > 0)
        return term

    def whole(self, x):
        """An operator that takes everything, by bounds that it spells out."""
        axis, rank, shape = self.axis(x), x.type.rank, list(x.shape)
        forms = [
            op.SLICE(x, [0] * rank, shape),
            op.STRIDED_SLICE(x, [0] * rank, shape, [1] * rank),
            op.GATHER(x, list(range(shape[axis])), axis=axis),
            op.BROADCAST_TO(x, shape),
            op.ADD(x, np.zeros(shape[axis:], np.float32)),
            op.SQUEEZE(x),
        ]
        return self.random.choice(forms + [op.RESIZE_BILINEAR(x, shape[1:3])] * (rank == 4))

    def count(self, x):
        size = op.GATHER(op.SHAPE(x), self.axis(x))
        return op.DIV(x, op.CAST(size, out_data_type="FLOAT32"))

    def flatten(self, x):
        dims = list(self.reshape(x).shape if self.random.random() < 0.5 else x.shape)
        dims[self.random.randrange(len(dims))] = -1
        return op.RESHAPE(x, dims)

    def matmul(self, x):
        need(2 <= x.type.rank <= 4 and -1 not in x.shape[-2:] and not self.is_int8)
        if self.random.random() < 0.4:
            return op.BATCH_MATMUL(x, self.constant([x.shape[-1], 3]))
        y = self.random.choice([y for y in self.pool if y.shape[:-2] == x.shape[:-2]])
        need(y.type.rank == x.type.rank and -1 not in y.shape[-2:])
        flags = {name: self.random.random() < 0.3 for name in ("adj_x", "adj_y")}
        return op.BATCH_MATMUL(x, y, **flags)
