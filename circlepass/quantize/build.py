"""Builds the model that a plan describes. The float model is only read, so plans can be tried."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.ir import Array, Graph, Model, Node, Quantization, TensorType, Value
from circlepass.ir.copy import Copier
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.ops.integers import LITERT, SCHEMES, Kernels, Range, Scheme
from circlepass.ops.options import default_options
from circlepass.ops.quantization import grid_of, quantized, with_scales
from circlepass.ops.table import SUMS, position_of
from circlepass.quantize.loops import Ends, ends_of
from circlepass.quantize.lstm import LSTM, in_int8, with_int8_weights
from circlepass.quantize.precisions import DTYPES, FLOAT, Plan, fits_fp16, is_data
from circlepass.quantize.scales import Scales
from circlepass.quantize.smoothing import Smoothing
from circlepass.quantize.states import State
from circlepass.quantize.weights import Store, Techniques, coarser, in_scheme, table_of
from circlepass.rewrite import Operand, op
from circlepass.rewrite.build import add_term
from circlepass.targets.target import Target

MAX_BIAS = 2.0**30  # steps, which leaves an int32 sum room for the products
MAX_RESCALE = 512  # between an addend and its sum; XNNPACK takes no more


@dataclass
class Source:
    """The float model, and all that was learnt of it."""

    model: Model
    ranges: Mapping[Value, Range]
    store: Store
    states: Sequence[State] = ()
    has_unit_scales: bool = True  # the target's FULLY_CONNECTED takes a scale for each unit
    kernels: Kernels = LITERT
    ends: Mapping[Value, str] = field(default_factory=dict)  # types that inputs and outputs pass in
    halves: dict[Hashable, Value] = field(default_factory=dict)

    def refused(self, plan: Plan, target: Target) -> Iterator[Node]:
        """The operators that the target would refuse for good, or take only in floats."""
        whole = self._whole(plan, Techniques(False, False, False))
        for graph in self.model.entries:
            _Graph(whole, graph, None)
        for node, new in whole.made.items():
            refusal = target.refusal(new)
            if refusal and set(refusal.passes) <= {"compute_in_float", "expand_quantized_weights"}:
                yield node

    def _whole(self, plan: Plan, how: Techniques) -> _Whole:
        return _Whole(
            self, plan, how, Scales(self.model, plan, self.ranges, self.states, self.kernels)
        )

    def build(self, plan: Plan, how: Techniques, watched: Sequence[Value] = ()) -> Model:
        """`watched` are values of one entry graph, to be its outputs."""
        whole = self._whole(plan, how)
        graphs = {graph: _Graph(whole, graph, None) for graph in self.model.entries}
        for graph, built in graphs.items():
            if own := [v for v in watched if v.producer and v.producer.graph is graph]:
                built.new.set_outputs(list(map(built.as_float, own)))
        signatures = [
            replace(
                each,
                graph=(built := graphs[each.graph]).new,
                inputs=[(name, built.as_float(value)) for name, value in each.inputs],
                outputs=[(name, built.as_float(value)) for name, value in each.outputs],
            )
            for each in self.model.signatures
        ]
        entries, model = [each.new for each in graphs.values()], self.model
        return replace(
            model,
            entries=entries,
            signatures=signatures,
            metadata=list(model.metadata),
            edits=model.edits + 1,
        )


@dataclass
class _Whole:
    source: Source
    plan: Plan
    how: Techniques
    scales: Scales
    made: dict[Node, Node] = field(default_factory=dict)
    called: dict[Graph, Graph] = field(default_factory=dict)

    def callee(self, graph: Graph, ends: Ends | None) -> Graph:
        if graph not in self.called:
            self.called[graph] = _Graph(self, graph, ends).new
        return self.called[graph]


class _Graph:
    """Without `ends`, its inputs and outputs stay floats."""

    def __init__(self, whole: _Whole, old: Graph, ends: Ends | None) -> None:
        self.whole, self.copier = whole, Copier()
        self._made: dict[Value, Value] = {}  # as its producer writes it
        self._forms: dict[Hashable, Value] = {}
        self._is_public = old in whole.source.model.entries
        taken, given = ends or (repeat(None), repeat(None))
        self.new = Graph(list(map(self._result, old.inputs, taken)), old.name)
        self.new.stored = old.stored
        for value in filter(is_data, old.inputs if self._is_public else ()):
            if dtype := whole.source.ends.get(value) or self._shared_type(value):
                self._forms[value] = self._made[value]
                self._made[value] = self._in(value, dtype)
        for node in old.nodes:
            self._add(node, whole.plan.get(node, FLOAT))
        for value in (v for v in old.outputs if v in whole.source.ends and v not in self._forms):
            self._made[value] = self._in(value, whole.source.ends[value])
        outputs = list(map(self._in, old.outputs, given))
        self.new.set_outputs(outputs, map(self.as_float, old.exposed))

    def _add(self, node: Node, precision: str) -> None:
        if precision in DTYPES and node.subgraphs:
            new = self._calling(node, ends_of(node, self.whole.plan))
        elif node.op == LSTM and precision in ("int8", "dynamic"):
            new = self.new.add(self._lstm(node, DTYPES.get(precision)))
        elif precision in DTYPES:
            new = self._in_integers(node, SCHEMES[precision])
        elif precision in ("dynamic", "int4"):
            new = self._with_narrow_weights(node, in_blocks=precision == "int4")
        else:
            read = self._as_half if precision == "fp16" else self.as_float
            inputs = [value and read(value) for value in node.inputs]
            outputs = [self._result(value, None) for value in node.outputs]
            new = self.new.add(node.clone(inputs, outputs, **self._callees(node, None)))
        new.origins, self.whole.made[node] = node.origins, new

    def _lstm(self, node: Node, dtype: str | None) -> Node:
        result = self._result(node.output, dtype)
        if dtype:
            return in_int8(node, self._in(node.input(0), dtype), result)
        return with_int8_weights(node, [v and self.as_float(v) for v in node.inputs], result)

    def _shared_type(self, value: Value) -> str | None:
        """An input is converted once, so that it can be stripped; a state to its output's type."""
        plan, states = self.whole.plan, self.whole.source.states
        writers = [following.producer for state, following in states if state is value]
        for nodes in (writers, value.users if len(value.uses) > 1 else []):
            if dtypes := {DTYPES[plan[n]] for n in nodes if n and plan.get(n) in DTYPES}:
                return "INT16" if "INT16" in dtypes else dtypes.pop()
        return None

    def _calling(self, node: Node, ends: Ends) -> Node:
        inputs = list(map(self._in, node.operands, [None] * (node.op == "IF") + ends.taken))
        outputs = list(map(self._result, node.outputs, ends.given))
        return self.new.add(
            Node(node.op, inputs, outputs, node.options | self._callees(node, ends))
        )

    def _callees(self, node: Node, ends: Ends | None) -> dict[str, Any]:
        def built(held: Any) -> Any:
            is_many = isinstance(held, tuple)
            return tuple(map(built, held)) if is_many else held and self.whole.callee(held, ends)

        return {key: built(node.options[key]) for key in SUBGRAPH_OPTIONS & node.options.keys()}

    def _result(self, value: Value, dtype: str | None) -> Value:
        """An output's name and place in the file go to the float that the caller gets."""
        new = self._made[value] = self.copier.value(value)
        if dtype is not None and is_data(value):
            new = self._made[value] = (
                Value(value.type) if self._is_public and value.is_output else new
            )
            new.type = self.whole.scales.type_of(value, dtype)
        return new

    def as_float(self, value: Value) -> Value:
        made = self._made.get(value) or self.copier.value(value)
        if made.type.dtype == value.type.dtype:
            return made
        if value not in self._forms:
            own = self.copier.value(value)
            self._forms[value] = own if own is not made else Value(value.type)
            self.new.add(Node("DEQUANTIZE", [made], [self._forms[value]], {}))
        return self._forms[value]

    def _in(self, value: Value, dtype: str | None) -> Value:
        if dtype is None or not is_data(value):
            return self.as_float(value)
        return self._as(value, self.whole.scales.type_of(value, dtype))

    def _as(self, value: Value, tensor: TensorType) -> Value:
        made = self._made.get(value) or self.copier.value(value)
        if made.type == tensor:
            return made
        if (value, tensor) not in self._forms:
            if value.array is not None:
                self._forms[value, tensor] = _saturated(value.array, tensor)
            else:
                self._forms[value, tensor] = add_term(self.new, op.QUANTIZE(made).typed(tensor))
        return self._forms[value, tensor]

    def _as_half(self, value: Value) -> Value:
        if value.array is None or not fits_fp16(value):
            return self.as_float(value)
        halves, key = self.whole.source.halves, (value.data, value.shape)
        if key not in halves:
            halves[key] = Value.constant(value.array.astype(np.float16))
        if key not in self._forms:
            self._forms[key] = add_term(self.new, op.DEQUANTIZE(self._own(halves[key], value)))
        return self._forms[key]

    def _own(self, constant: Value, like: Value) -> Value:
        """Each graph has its own values, on shared data."""
        own = self.copier.value(constant)
        own.name = like.name
        return own

    def _in_integers(self, node: Node, scheme: Scheme) -> Node:
        dtype, is_layer = scheme.data, node.op in LAYERS
        inputs = self._layer_operands(node, scheme) if is_layer else self._operands(node, dtype)
        outputs, options = (
            [self._result(value, dtype) for value in node.outputs],
            dict(node.options),
        )
        if "pot_scale_int16" in options and dtype == "INT16":
            options["pot_scale_int16"] = False
        if node.op == "CAST":
            options |= {key: dtype for key, held in options.items() if held == "FLOAT32"}
        fixed = self.whole.source.kernels.rule(node.op).result(dtype)
        if fixed is None or outputs[0].type.quant == fixed:
            return self.new.add(Node(node.op, inputs, outputs, options))
        own = Value(outputs[0].type._replace(quant=fixed))  # what it is tied to needs another scale
        new = self.new.add(Node(node.op, inputs, [own], options))
        self.new.add(Node("QUANTIZE", [own], outputs, {}))
        return new

    def _operands(self, node: Node, dtype: str) -> list[Value | None]:
        scales, operands = self.whole.scales, []
        for value in node.inputs:
            if value is None or value.array is None or node.op not in SUMS:
                operands.append(value and self._in(value, dtype))
                continue
            tensor = scales.type_of(value, dtype)
            result = grid_of(scales.type_of(node.output, dtype))
            assert tensor.quant is not None and result is not None
            step = max(tensor.quant.scale[0], result.step / MAX_RESCALE)
            step = step if value.array.any() else result.step
            quant = with_scales([step], tensor.quant.zero_point[0])
            operands.append(self._as(value, tensor._replace(quant=quant)))
        return operands

    def _layer_operands(self, node: Node, scheme: Scheme) -> list[Value | None]:
        layer = Layer(node)
        x = self._in(layer.x, scheme.data)
        weights, bias = self._weights(layer, scheme, _scales_of(x)[0])
        stored = None
        if bias is not None or node.op != "FULLY_CONNECTED":
            real = np.zeros(layer.units) if bias is None else bias.ravel()
            stored = quantized(real, scheme.bias, with_scales(_scales_of(x) * _scales_of(weights)))
        if node.op == "TRANSPOSE_CONV":
            return [self.as_float(node.input(0)), weights, x, stored]
        return [x, weights, stored]

    def _weights(self, layer: Layer, scheme: Scheme, step: float) -> tuple[Value, Array | None]:
        """With the real bias that goes with them. `step` is the scale of the layer's input."""
        node, source, scales = layer.node, self.whole.source, self.whole.scales
        bias = layer.bias.array if layer.bias else None
        if table_of(node) is None:
            return self._as(layer.weights, scales.as_weights(layer.weights, scheme.weights)), bias

        def least_scales() -> Array:
            most = MAX_BIAS if scheme.bias == "INT32" or scheme.weights == "INT8" else MAX_BIAS**2
            return np.broadcast_to(
                np.abs(0.0 if bias is None else bias.ravel()) / step / most, layer.units
            )

        if scheme.weights != "INT8":
            return self._own(in_scheme(node, scheme, least_scales()), layer.weights), bias
        is_one = node.op == "FULLY_CONNECTED" and not source.has_unit_scales
        stored = source.store.stored(node, self.whole.how, False, False, is_one)
        weights, bias = stored.weights, bias if stored.bias is None else stored.bias
        if (least_scales() > _scales_of(weights)).any():
            weights = coarser(node, least_scales(), is_one)
        return self._own(weights, layer.weights), bias

    def _with_narrow_weights(self, node: Node, in_blocks: bool) -> Node:
        table = table_of(node)
        assert table is not None
        stored = self.whole.source.store.stored(node, self.whole.how, in_blocks, True, False)
        weights, result = self._own(stored.weights, table), self._result(node.output, None)
        if node.op == "GATHER":
            return self._gathered(node, weights, result)
        inputs = [weights if v is table else v and self.as_float(v) for v in node.inputs]
        if node.op in LAYERS:
            inputs[0] = self._smoothed(node.input(0), stored.smoothing)
        if stored.bias is not None:
            at = position_of(node.op, "bias")
            inputs[at : at + 1] = [Value.constant(stored.bias)]
        has_option = "asymmetric_quantize_inputs" in node.options
        options = node.options | ({"asymmetric_quantize_inputs": True} if has_option else {})
        return self.new.add(Node(node.op, inputs, [result], options))

    def _gathered(self, node: Node, table: Value, result: Value) -> Node:
        """GATHER takes one scale for a table, so each row's own is looked up beside it."""
        indices, one = self.as_float(node.input(1)), with_scales([1])
        steps = Value(table.type._replace(quant=one), table.name, data=table.data)
        scales = _scales_of(table).astype(np.float32).reshape(-1, *[1] * (table.type.rank - 1))
        rows = op.GATHER(steps, indices).typed(result.type._replace(dtype="INT8", quant=one))
        factors = (op.DEQUANTIZE(rows), op.GATHER(scales, indices))
        operands = [add_term(self.new, each) for each in factors]
        return self.new.add(Node("MUL", operands, [result], default_options("MUL")))

    def _smoothed(self, value: Value, smoothing: Smoothing) -> Value:
        key = value, id(smoothing.shift), id(smoothing.factor)
        if key not in self._forms:
            term: Operand = self.as_float(value)
            term = term if smoothing.shift is None else term - smoothing.shift
            term = term if smoothing.factor is None else term * (1 / smoothing.factor)
            self._forms[key] = add_term(self.new, term)
        return self._forms[key]


def _scales_of(value: Value) -> Array:
    quant: Quantization | None = value.type.quant
    assert quant is not None
    return np.array(quant.scale)


def _saturated(array: Array, tensor: TensorType) -> Value:
    grid = grid_of(tensor)
    assert grid is not None
    stored = grid.saturated(np.rint(array.astype(np.float64) / grid.step))
    return Value.constant(np.asarray(stored).astype(tensor.dtype.lower()), quant=tensor.quant)
