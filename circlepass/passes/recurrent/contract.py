"""A layer as one composite operator, and back. docs/reference/recurrent.md has the contract."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from circlepass.ir import Node, Value
from circlepass.passes.recurrent.layer import (
    GATES,
    STATES,
    Activation,
    Cell,
    Direction,
    Layer,
    Weights,
)
from circlepass.passes.recurrent.paired import can_pair
from circlepass.passes.recurrent.schedule import can_stop_early, forwards, paired, tuned
from circlepass.passes.recurrent.step import gate_groups
from circlepass.rewrite import (
    Context,
    Declined,
    Operand,
    Term,
    build_graph,
    composite,
    known,
    require,
)
from circlepass.rewrite.build import attributes_of

PREFIX = "circlepass."
JOINT = "joint"
MIN_PAIRED_STEPS = 4  # fewer do not pay for stacking the directions


def to_composite(layer: Layer, form: Callable[[Layer], list[Operand]] = tuned) -> list[Term]:
    """The layer's results, as those of one composite."""
    layer = layer.checked()
    operands = _operands(layer)
    inputs = [Value(operand.type) for operand in operands]
    results = form(_inside(layer, dict(zip(operands, inputs))))
    body = build_graph(inputs, results)
    return composite(PREFIX + layer.cell, operands, body, _attributes(layer)).results()


def _inside(layer: Layer, inputs: dict[Operand, Value]) -> Layer:
    """The layer on the inputs of its decomposition.

    Constants stay constants, on the bytes of the operands: XNNPACK packs no other weights once.
    """

    def inner(operand: Operand) -> Operand:
        return operand if operand is None or operand.array is not None else inputs[operand]

    directions = tuple(
        replace(each, initial=tuple(map(inner, layer.initial_states(each))))
        for each in layer.directions
    )
    x, mask, lengths = map(inner, (layer.x, layer.mask, layer.lengths))
    return replace(layer, x=x, directions=directions, mask=mask, lengths=lengths)


def faster_form(node: Node, ctx: Context) -> list[Operand] | None:
    """For the default pipeline to inline in place of the node's decomposition, if there is one.

    Pairing needs the weights in another layout, which a composite would have to hold beside its
    operands, and BATCH_MATMUL, which other targets lack or run slowly. A loop that stops early
    cannot be unrolled for them.
    """
    if not (ctx.policy.prefers.pairs_directions and ctx.format == "tflite" and is_layer(node)):
        return None
    layer = from_composite(node)
    if can_pair(layer) and not 0 < layer.steps < MIN_PAIRED_STEPS:
        return paired(layer)
    return forwards(layer) if can_stop_early(layer) else None


def is_layer(node: Node) -> bool:
    return node.op == "STABLEHLO_COMPOSITE" and node.options["name"] in [PREFIX + c for c in GATES]


def from_composite(node: Node) -> Layer:
    """The layer that a node of `is_layer` stands for. Declines if it breaks the contract."""
    attributes = known(attributes_of(node), "its attributes cannot be read")
    try:
        layer = _layer(node.options["name"].removeprefix(PREFIX), iter(node.operands), attributes)
        return layer.checked()
    except (KeyError, IndexError, TypeError, StopIteration):
        raise Declined("it lacks an operand or an attribute") from None


def _operands(layer: Layer) -> list[Operand]:
    operands = [layer.x]
    for each in layer.directions:
        operands += [] if each.kernel else [each.input_weights.stored]
        operands += [each.step_weights.rows(*rows).stored for rows in gate_groups(layer.cell, each)]
        operands += [*map(Value.constant, each.biases), *layer.initial_states(each)]
    return operands + [given for given in (layer.mask, layer.lengths) if given is not None]


def _attributes(layer: Layer) -> dict[str, Any]:
    def each(read: Callable[[Direction], Any]) -> list[Any]:
        return [read(direction) for direction in layer.directions]

    masking = "mask" if layer.mask is not None else "lengths" if layer.is_masked else "none"
    return {
        "time_major": layer.time_major,
        "output": layer.output,
        "merge": layer.merge,
        "final_states": layer.final_states,
        "masking": masking,
        "masked_output": layer.masked_output,
        "reverse": each(lambda d: bool(d.reverse)),
        "step_order": each(lambda d: bool(d.step_order)),
        "reset_after": each(lambda d: bool(d.reset_after)),
        "activation": each(lambda d: _spelled(d.activation)),
        "gate_activation": each(lambda d: _spelled(d.gate_activation)),
        "output_activation": each(lambda d: _spelled(d.output_activation or d.activation)),
        "cell_clip": each(lambda d: float(d.cell_clip)),
        "input_product": each(lambda d: JOINT if d.kernel else _product(d.input_weights)),
        "state_product": each(lambda d: _product(d.state_weights)),
    }


def _spelled(activation: Activation) -> dict[str, Any]:
    return activation._asdict() if activation.name == "HARD_SIGMOID" else {"name": activation.name}


def _product(weights: Weights) -> str:
    return "float" if not weights.hybrid else "asymmetric" if weights.asymmetric else "symmetric"


def _layer(cell: Any, operands: Iterator[Operand], attributes: dict[str, Any]) -> Layer:
    x, directions = next(operands), []
    for index in range(len(attributes["reverse"])):
        own = {key: held[index] for key, held in attributes.items() if isinstance(held, list)}
        directions.append(_direction(cell, operands, own))
    shared = ("time_major", "output", "merge", "final_states", "masked_output")
    layer = Layer(cell, x, tuple(directions), **{key: attributes[key] for key in shared})
    masking = attributes["masking"]
    return layer if masking == "none" else replace(layer, **{masking: next(operands)})


def _direction(cell: Cell, operands: Iterator[Operand], own: dict[str, Any]) -> Direction:
    def constant() -> Any:
        operand = next(operands)
        require(operand.array is not None, "its weights are not constant")
        return operand

    def weights(product: str) -> Weights:
        return Weights(constant(), product != "float", product == "asymmetric")

    w = None if own["input_product"] == JOINT else weights(own["input_product"])
    u = Weights.stacked([weights(own["state_product"]) for _ in range(2 if cell == "gru" else 1)])
    return Direction(
        *((w, u) if w else u.apart(u.shape[0] // GATES[cell])),
        constant().array,
        constant().array,
        tuple([next(operands) for _ in range(STATES[cell])]),
        own["reverse"],
        own["step_order"],
        Activation(**own["activation"]),
        Activation(**own["gate_activation"]),
        own["reset_after"],
        Activation(**own["output_activation"]),
        own["cell_clip"],
        None if w else u,
    )
