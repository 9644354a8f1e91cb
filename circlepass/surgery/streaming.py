"""A model that takes a whole sequence, turned into one that takes a step with each call."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlepass.ir import Graph, Model, Node, Signature, TensorType, Value
from circlepass.ir.copy import copy_model
from circlepass.ir.walk import upstream
from circlepass.ops.table import has_effects
from circlepass.passes.legalize.pieces import joined, sliced
from circlepass.passes.recurrent.contract import from_composite, is_layer
from circlepass.passes.recurrent.fuse import fuse_gru, fuse_lstm, fuse_rnn
from circlepass.passes.recurrent.layer import STATES, Layer
from circlepass.passes.recurrent.schedule import unrolled
from circlepass.passes.recurrent.sequence_ops import SEQUENCE_OPS, from_sequence_op
from circlepass.passes.recurrent.step import is_zero
from circlepass.rewrite import Context, Declined, Operand, build_graph, model_pass, require
from circlepass.rewrite.build import copy_of, reshaped
from circlepass.rewrite.driver import run_group
from circlepass.rewrite.inline import inlined
from circlepass.surgery.description import DESCRIPTION
from circlepass.surgery.interface import state_names
from circlepass.surgery.timeline import Streamed, Timeline


@model_pass(is_surgery=True)
def make_streaming(model: Model, ctx: Context) -> None:
    """Make a model of forward recurrent layers take one step a call, with its state passed along.

    Each state gets an output `next_state_N` and, unless it came from an input already, an input
    `state_N`. Feed zeros at the first step, and then what the call before returned. The rest of
    the model must treat each step alone, or read only the last.
    """
    suspects = (n for n in model.main.nodes if n.subgraphs or n.op in SEQUENCE_OPS)
    blamed = next(suspects, None) or next(iter(model.main.nodes), None)
    if blamed is None:
        return
    with ctx.attempt(blamed):
        is_alone = all(each.graph is model.main for each in model.signatures)
        require(is_alone, "the model has signatures on other graphs")
        fused = Context(copy_model(model))
        run_group([fuse_gru, fuse_lstm, fuse_rnn], fused)
        stream = _streamed(fused.model.main)
        has_changed = stream.time.steps > 1 or len(stream.inputs) > len(model.main.inputs)
        require(has_changed, "it takes one step a call already")
        _install(model, stream, ctx)
        ctx.expect.fixed_sizes = True  # the sequence has become one step


def _layer_of(node: Node) -> Layer | None:
    if node.op in SEQUENCE_OPS:
        return from_sequence_op(node)
    return from_composite(node) if is_layer(node) else None


def _streamed(graph: Graph) -> _Stream:
    layers = {node: layer for node in graph.nodes if (layer := _layer_of(node))}
    require(layers, "it has no recurrent layer that fuse_gru, fuse_rnn or fuse_lstm would take")
    is_static = all(value.type.is_static for value in graph.inputs)
    require(is_static, "an input's shape is open; pin it with --input-shape")
    lengths = {layer.steps for layer in layers.values()}
    require(len(lengths) == 1, "its layers differ in length")
    steps, sources = lengths.pop(), _sources(layers.values())
    # Which axis of the inputs is time shows in whether it arrives at the layers as time.
    reasons = []
    for axis in (1, 0, 2, 3):
        timed = [v for v in sources if steps > 1 and v.shape[axis : axis + 1] == (steps,)]
        if timed or steps == 1:
            try:
                strides = {value: math.prod(value.shape[axis + 1 :]) for value in timed}
                return _Stream(graph, layers, Timeline(steps), strides)
            except Declined as declined:
                reasons.append(str(declined))
    raise Declined(reasons[0] if reasons else f"no input has the layers' {steps} steps")


def _sources(layers: Iterable[Layer]) -> set[Value]:
    """The inputs of the graph that the layers read as sequences."""
    read = [value for layer in layers for value in (layer.x, layer.mask) if value is not None]
    behind = upstream(read, lambda value: value.producer and not is_layer(value.producer))
    return {v for v in behind if not (v.producer or v.is_constant or v.is_variable)}


class _Stream:
    """The terms of one step of a graph."""

    def __init__(
        self, graph: Graph, layers: dict[Node, Layer], time: Timeline, strides: dict[Value, int]
    ) -> None:
        self.graph, self.time = graph, time
        self.values: dict[Value, Streamed] = {}
        for value in graph.inputs:
            stride = strides.get(value, 0)
            step = time.one_step(value.type, stride) if stride else value.type
            self.values[value] = Streamed(Value(step, value.name), stride)
        self.inputs: list[Value] = [self.values[value].term for value in graph.inputs]
        self.states: list[tuple[int, Operand]] = []  # the position of its input; its next value
        for node in graph.nodes:
            if node in layers:
                results = self._step(layers[node])
            else:
                require(not has_effects(node), f"{node.title} keeps state or has effects")
                results = time.apply(node, [self.get(v) if v else None for v in node.inputs])
            self.values.update(zip(node.outputs, results))

    def get(self, value: Value) -> Streamed:
        return self.values.get(value) or Streamed(value)

    def _step(self, layer: Layer) -> list[Streamed]:
        direction = layer.directions[0]
        require(len(layer.directions) == 1 and not direction.reverse, "a layer runs backwards")
        require(layer.lengths is None, "a layer takes sequence lengths")
        x, mask = (v and self._sequence(layer, v) for v in (layer.x, layer.mask))
        starts = layer.initial_states(direction)
        repeats = layer.is_masked and layer.masked_output == "carry"
        require(not repeats or is_zero(starts[0]), "a masked layer starts from a given state")
        shape = (layer.batch, direction.units)
        initial = tuple(self._state_input(start, shape) for start in starts)
        one = replace(layer, x=x, mask=mask, directions=(replace(direction, initial=initial),))
        results = unrolled(replace(one, final_states=True))
        outputs, finals = results[: -STATES[layer.cell]], results[-STATES[layer.cell] :]
        if repeats:  # the output before is then the state
            outputs = [reshaped(finals[0], output.type.shape) for output in outputs]
        self.states += zip(map(self.inputs.index, initial), finals)
        is_long = self.time.steps > 1
        stride = self._stride(layer, direction.units) * (layer.output == "sequence")
        return [
            *(Streamed(output, stride, is_long and not stride) for output in outputs),
            *(Streamed(final, 0, is_long) for final in finals if layer.final_states),
        ]

    def _stride(self, layer: Layer, features: int) -> int:
        return features * (layer.batch if layer.time_major else 1) * (self.time.steps > 1)

    def _sequence(self, layer: Layer, value: Value) -> Operand:
        term, stride, _ = self.get(value)
        wanted = self._stride(layer, math.prod(value.shape[2:]))
        require(stride == wanted, "a layer's steps are not those of the input")
        return term

    def _state_input(self, start: Value, shape: tuple[int, int]) -> Value:
        if is_zero(start):
            self.inputs.append(Value(TensorType("FLOAT32", shape)))
            return self.inputs[-1]
        is_own = start in self.graph.inputs and len(start.uses) == 1 and start.shape == shape
        require(is_own, "a layer starts from neither zeros nor an input of its own")
        state: Value = self.values[start].term
        return state


def _install(model: Model, stream: _Stream, ctx: Context) -> None:
    old = model.main
    require(not old.exposed, "its signature returns inner tensors")
    outputs = [stream.get(value) for value in stream.graph.outputs]
    terms = [each.term for each in outputs] + [term for _, term in stream.states]
    # Each output needs a tensor of its own, for its name.
    own = [copy_of(term, term.type) if isinstance(term, Value) else term for term in terms]
    graph = build_graph(stream.inputs, own, old.name)
    for new, before in zip(graph.outputs, old.outputs):
        new.name = before.name
    names = state_names(model)
    for (position, _), following in zip(stream.states, graph.outputs[len(outputs) :]):
        name, state = next(names), graph.inputs[position]
        state.name, following.name = state.name or name, f"next_{name}"
    whole = _WholeSequence(
        stream.time.steps,
        [(value.type, stream.get(value).stride) for value in stream.graph.inputs],
        [(value.type, each.stride) for value, each in zip(old.outputs, outputs)],
        [position for position, _ in stream.states],
    )
    ctx.expect.adapters.append(whole)
    ctx.expect.reset_state |= any(node.op in SEQUENCE_OPS for node in old.nodes)
    model.entries[0], model.signatures = graph, _moved(model.signatures, graph)
    model.edits += 1
    ctx.applied[ctx.pass_name] += 1
    if model.find_metadata(DESCRIPTION) is not None:
        model.set_metadata(DESCRIPTION, None)
        ctx.warn(f"dropped the {DESCRIPTION} metadata: it describes a model of whole sequences")


def _moved(signatures: Sequence[Signature], graph: Graph) -> list[Signature]:
    """The signatures on a graph with more, or fewer, inputs and outputs at the end."""

    def side(
        entries: list[tuple[str | None, Value]], old: list[Value], new: list[Value]
    ) -> list[tuple[str | None, Value]]:
        places = dict(zip(old, new))
        kept = [(name, places[value]) for name, value in entries if value in places]
        return kept + [(value.name, value) for value in new[len(old) :]]

    return [
        replace(
            each,
            graph=graph,
            inputs=side(each.inputs, each.graph.inputs, graph.inputs),
            outputs=side(each.outputs, each.graph.outputs, graph.outputs),
        )
        for each in signatures
    ]


@dataclass
class _WholeSequence:
    """For validation: calls the result once for each step, within one graph."""

    steps: int
    inputs: list[tuple[TensorType, int]]  # the original's, with their strides
    outputs: list[tuple[TensorType, int]]
    states: list[int]  # the position of the input that each further output feeds

    def __call__(self, original: Model, result: Model) -> tuple[Model, Model]:
        step = result.main
        inputs = [Value(tensor, v.name) for (tensor, _), v in zip(self.inputs, step.inputs)]
        fed = inputs + [Value.constant(np.zeros(v.shape, "f")) for v in step.inputs[len(inputs) :]]
        calls: list[list[Operand]] = []
        for time in range(self.steps):
            for position, (value, (_, stride)) in enumerate(zip(inputs, self.inputs)):
                if stride:
                    one = sliced(_by_step(value, self.steps, stride), 1, time, 1)
                    fed[position] = reshaped(one, step.inputs[position].shape)
            calls.append(inlined(step, fed))
            for position, state in zip(self.states, calls[-1][len(self.outputs) :]):
                fed[position] = state
        outputs = [
            reshaped(joined([_by_step(y, 1, stride) for y in ys], 1), tensor.shape)
            if stride
            else ys[-1]
            for (tensor, stride), ys in zip(self.outputs, zip(*calls))
        ]
        graph = build_graph(inputs, outputs, step.name)
        for new, old in zip(graph.outputs, step.outputs):
            new.name = old.name
        return original, replace(
            result, entries=[graph], signatures=_moved(result.signatures, graph)
        )


def _by_step(x: Operand, steps: int, stride: int) -> Operand:
    return reshaped(x, (x.type.size // (steps * stride), steps, stride))
