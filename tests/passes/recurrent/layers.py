"""Random layers, and what they compute in NumPy, one row and one step at a time."""

from dataclasses import replace

import numpy as np

from circlepass.formats import model_bytes
from circlepass.ir import Model, Value
from circlepass.passes.recurrent.contract import to_composite
from circlepass.passes.recurrent.layer import (
    GATES,
    SIGMOID,
    STATES,
    TANH,
    Activation,
    Direction,
    Layer,
    Weights,
)
from circlepass.validate.litert import open_interpreter, set_inputs
from tests.support import f32, i32, model_of, quantization, tensor

FUNCTIONS = {
    "TANH": lambda x, _: np.tanh(x),
    "LOGISTIC": lambda x, _: 1 / (1 + np.exp(-x)),
    "RELU": lambda x, _: np.maximum(x, 0),
    "NONE": lambda x, _: x,
    "HARD_SIGMOID": lambda x, slope: np.clip(x * slope + 0.5, 0, 1),
}


def stored(rng, rows, columns, storage="float32"):
    matrix = (rng.standard_normal((rows, columns)) * 0.6 / np.sqrt(columns)).astype(np.float32)
    if storage.startswith("float"):
        return Weights(Value.constant(matrix.astype(storage)))
    scales = np.abs(matrix).max(axis=1) / 127
    rounded = np.rint(matrix / scales[:, None]).astype(np.int8)
    hybrid = storage == "hybrid"
    return Weights(Value.constant(rounded, quant=quantization(scales)), hybrid, hybrid)


def direction(cell, features, units, seed=0, storage="float32", **options):
    rng, rows = np.random.default_rng(seed), GATES[cell] * units
    matrices = [stored(rng, rows, columns, storage) for columns in (features, units)]
    biases = (rng.standard_normal((2, rows)) * 0.3).astype(np.float32)
    return Direction(*matrices, *biases, **options)


def simple(cell="gru", batch=1, steps=5, features=3, units=4, both=False, own=None, **options):
    """`own` has options of the directions."""
    directions = [direction(cell, features, units, **own or {})]
    if both:
        directions.append(direction(cell, features, units, seed=1, reverse=True, **own or {}))
    shape = (steps, batch) if options.get("time_major") else (batch, steps)
    return Layer(cell, f32("x", *shape, features), tuple(directions), **options)


def fused(layer):
    return model_of(*to_composite(layer))


def random_layer(seed, open_shapes=True, twins=False):
    """A layer, and inputs for it by name. `twins` are two directions of one kind."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    cell, batch, features = pick("gru", "gru", "lstm", "rnn"), pick(1, 1, 2, 3), pick(1, 3, 5)
    steps = pick(1, 2, 7, 16, 19, 37, 64, 131, 300) if open_shapes else pick(1, 2, 7, 19)
    merge, units = pick("concat", "sum", "average", "product", "none"), pick(1, 4, 6)
    rows, length = (pick(n, n, n, -1) if open_shapes else n for n in (batch, steps))
    time_major = pick(False, True)
    sizes, shape = ((batch, steps), (rows, length))
    if time_major:
        sizes, shape = sizes[::-1], shape[::-1]
    inputs = {"x": rng.standard_normal((*sizes, features)).astype(np.float32)}

    def state(name, size):
        kind = pick("zeros", "constant", "input")
        if kind == "input":
            inputs[name] = rng.standard_normal((batch, size)).astype(np.float32)
            return f32(name, rows, size)
        return None if kind == "zeros" else rng.standard_normal((1, size)).astype(np.float32)

    directions = []
    for index, reverse in enumerate(pick([False], [True], [False, True], [False, True])):
        size = pick(units, 5) if merge in ("concat", "none") else units
        each = direction(
            cell, features, size, [seed, index], pick("float32", "float32", "float16", "int8"),
            initial=tuple(state(f"state{index}{n}", size) for n in range(STATES[cell])),
            reverse=reverse, step_order=pick(False, False, True), reset_after=pick(True, False),
            activation=pick(TANH, TANH, Activation("RELU")),
            gate_activation=pick(SIGMOID, SIGMOID, Activation("HARD_SIGMOID", pick(0.2, 1 / 6))),
        )  # fmt: skip
        directions.append(pick(each, each, replace(each, input_bias=None, state_bias=None)))
    if twins:
        first = replace(
            directions[0], state_weights=stored(rng, *directions[0].state_weights.shape)
        )
        other = direction(cell, features, first.units, seed)
        own = {k: getattr(other, k) for k in ("input_weights", "state_weights", "state_bias")}
        directions = [first, replace(first, reverse=not first.reverse, **own)]
    output = pick("sequence", "sequence", "last", "none")
    layer = Layer(
        cell, f32("x", *shape, features), tuple(directions), time_major, output, merge,
        final_states=output == "none" or pick(False, True),
    )  # fmt: skip
    masking = pick(None, None, "mask", "lengths")
    if masking == "mask":
        inputs["mask"] = rng.random(sizes) < 0.7
        inputs["x"][~inputs["mask"]] = np.nan
        mask = tensor("BOOL", "mask", *shape)
        layer = replace(layer, mask=mask, masked_output=pick("zero", "carry"))
    elif masking == "lengths":
        inputs["lengths"] = rng.integers(0, steps + 1, batch).astype(np.int32)
        layer = replace(layer, lengths=i32("lengths", rows))
    return layer, inputs


def cell_step(cell, d, x, states):
    def f(v):
        return FUNCTIONS[d.activation.name](v, d.activation.slope)

    def gate(v):
        return FUNCTIONS[d.gate_activation.name](v, d.gate_activation.slope)

    h, u, (input_bias, state_bias) = states[0], d.state_weights.real, d.biases
    a = np.split(d.input_weights.real @ x + input_bias, GATES[cell])
    b = np.split(u @ h + state_bias, GATES[cell])
    if cell == "rnn":
        return [f(a[0] + b[0])]
    if cell == "lstm":
        c = gate(a[1] + b[1]) * states[1] + gate(a[0] + b[0]) * f(a[2] + b[2])
        return [gate(a[3] + b[3]) * f(c), c]
    z, r = gate(a[0] + b[0]), gate(a[1] + b[1])
    recurrent = r * b[2] if d.reset_after else np.split(u @ (r * h) + state_bias, 3)[2]
    return [z * h + (1 - z) * f(a[2] + recurrent)]


def one_row(layer, d, x, mask, length, states):
    """The sequence, the last output and the final states."""
    sequence, output = np.zeros((len(x), d.units)), np.zeros(d.units)
    for time in range(len(x))[:: -1 if d.reverse else 1]:
        if mask[time] and time < length:
            states = cell_step(layer.cell, d, x[time].astype(np.float64), states)
            output = states[0]
        elif layer.masked_output == "zero":
            output = np.zeros(d.units)
        sequence[time] = output
    if d.reverse and d.step_order:
        sequence[:length] = sequence[:length][::-1].copy()
    return sequence, output, *states


def reference(layer, inputs):
    x = inputs["x"]
    mask = inputs.get("mask", np.ones(x.shape[:2], bool))
    if layer.time_major:
        x, mask = x.swapaxes(0, 1), mask.T
    lengths = inputs.get("lengths", [x.shape[1]] * len(x))
    outputs, finals = [], []
    for d in layer.directions:
        given = [inputs.get(state.name, state.array) for state in layer.initial_states(d)]
        given = [np.broadcast_to(state, (len(x), d.units)) for state in given]
        rows = [one_row(layer, d, *row[:3], row[3:]) for row in zip(x, mask, lengths, *given)]
        sequence, last, *states = map(np.stack, zip(*rows))
        sequence = sequence.swapaxes(0, 1) if layer.time_major else sequence
        outputs += {"sequence": [sequence], "last": [last], "none": []}[layer.output]
        finals += states if layer.final_states else []
    if len(outputs) == 2 and layer.merge != "none":
        a, b = outputs
        merges = {"sum": np.add, "product": np.multiply, "average": lambda a, b: (a + b) / 2}
        outputs = [merges.get(layer.merge, lambda a, b: np.concatenate([a, b], -1))(a, b)]
    return outputs + finals


def computed(model: Model, inputs):
    interpreter = open_interpreter(model_bytes(model), delegated=True)
    set_inputs(interpreter, {i: inputs[value.name] for i, value in enumerate(model.main.inputs)})
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def assert_computes(model, layer, inputs):
    for found, wanted in zip(computed(model, inputs), reference(layer, inputs), strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5, equal_nan=False)
