"""Quantises every operator in one of ONE's schemes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.errors import UsageError, did_you_mean
from circlepass.ir import Array, Model, Node, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.integers import ONE
from circlepass.quantize.build import Source
from circlepass.quantize.calibrate import ranges_of
from circlepass.quantize.dataset import generated_calls
from circlepass.quantize.masks import clamp_masks
from circlepass.quantize.one.request import Request
from circlepass.quantize.precisions import FLOAT, Choices, is_data, is_finite
from circlepass.quantize.running import Call, Meter, decibels
from circlepass.quantize.scales import unshare_constants
from circlepass.quantize.search import Search
from circlepass.quantize.simulation import simulated
from circlepass.quantize.weights import Store, Techniques

PLAIN = Techniques(False, False, False)  # as ONE rounds
WIDE = "int16 by channel"


class _Everything(Choices):
    def nearest(self, node: Node, precision: str) -> str:
        return precision if any(map(is_data, (*node.operands, *node.outputs))) else FLOAT


@dataclass
class OneQuantizer:
    """Its models keep float inputs and outputs, with a conversion from the type that was asked."""

    floats: Model
    request: Request

    def __post_init__(self) -> None:
        self.model = model = copy_model(self.floats)
        unshare_constants(model)
        self._choices = _Everything(model, {}, None)
        self.plan = {n: self._choices.nearest(n, self.request.scheme) for n in model.nodes()}
        if set(self.plan.values()) <= {FLOAT} or any(map(_is_quantised, model.nodes())):
            raise UsageError(f"{model.label}: it is no float model; --requantize takes an int8 one")
        for node in (node for node in model.nodes() if problem(node)):
            raise UsageError(f"{model.label}: {node} cannot be quantised: {problem(node)}")
        self._overrides = dict(self._named_layers())
        self.plan |= self._overrides
        self.input_types = self._types("input", model.main.inputs, self.request.input_types)
        self.output_types = self._types("output", model.main.outputs, self.request.output_types)

    def source(self, calls: Callable[[], Iterator[Call]]) -> Source:
        model, summary = self.model, self.request.summary
        ranges = ranges_of(model, calls(), True, summary)
        if clamp_masks(model, ranges):
            ranges = ranges_of(model, calls(), True, summary)
        for node in model.nodes():
            for value in filter(is_data, (*node.operands, *node.outputs)):
                if not is_finite(value.array if value.is_constant else ranges.get(value)):
                    raise UsageError(
                        f"{model.label}: no sample reaches {node}, or it is not finite"
                    )
        ends = {
            v: t.upper()
            for v, t in (self.input_types | self.output_types).items()
            if t != "float32"
        }
        return Source(model, ranges, Store(model, {}), kernels=ONE, ends=ends)

    def built(self, source: Source) -> Model:
        return source.build(self.plan, PLAIN)

    def mix(
        self,
        source: Source,
        calls: list[Call],
        min_snr: float | None,
        progress: Callable[[str], None],
    ) -> None:
        """Widen the most harmful layers of the plan to int16."""
        meter, ladder = Meter(self.floats, calls, True), [self.request.scheme, WIDE]
        search = Search(source, self._choices, meter, ladder, progress, simulated)
        if (ratio := self.request.error_ratio) is not None:
            most, least = (math.sqrt(search.noise(search.all_at(each))) for each in ladder)
            allowed = decibels((least + ratio * (most - least)) ** 2) - search.margin
            min_snr = max(allowed - 1e-6, -math.inf if min_snr is None else min_snr)
        self.plan = search.run(min_snr, may_fit=False)[0] | self._overrides

    def _named_layers(self) -> Iterator[tuple[Node, str]]:
        nodes = {v.name: node for node in self.model.nodes() for v in node.outputs if v.name}
        for spellings, scheme in self.request.layers:
            names = next((each for each in spellings if nodes.keys() >= {*each}), None)
            if names is None:
                name = min({*spellings[0]} - nodes.keys())
                hint = did_you_mean(name, nodes)
                raise UsageError(f"--quant_config: {self.model.label} has no layer '{name}'{hint}")
            yield from ((nodes[n], self._choices.nearest(nodes[n], scheme)) for n in names)

    def _types(self, side: str, values: list[Value], asked: Sequence[str]) -> dict[Value, str]:
        """Of those that are floats. One type for all leaves the others as they are."""
        if len(asked) not in (0, 1, len(values)):
            count = f"{len(asked)} types for {len(values)}"
            raise UsageError(f"{self.model.label}: --{side}_type gives {count} {side}s")
        default = [self.request.scheme.split()[0]]
        pairs = list(zip(values, asked if len(asked) > 1 else [*(asked or default)] * len(values)))
        for value, name in pairs:
            able = ("uint8", "int16", "float32") if is_data(value) else (value.type.dtype.lower(),)
            if name not in able and (is_data(value) or len(asked) > 1):
                raise UsageError(
                    f"--{side}_type: '{value.name}' takes {' or '.join(able)}, not {name}"
                )
        return {value: name for value, name in pairs if is_data(value)}


def problem(node: Node) -> str:
    """Why no scheme of ONE's holds the operator. Else nothing."""
    if not any(map(is_data, (*node.operands, *node.outputs))):
        return ""
    if any(value.is_variable for value in node.operands):
        return "it keeps its state in place; one-optimize --unroll_unidirseqlstm writes an LSTM out"
    if node.op == "CUSTOM" or node.pinned:
        return "it is not known what it computes"
    layer = Layer(node) if node.op in LAYERS else None
    if layer and not (layer.has_usual_layout and (layer.bias is None or layer.bias.is_constant)):
        return "its weights are shuffled, or its bias is not constant"
    return ""


def _is_quantised(node: Node) -> bool:
    return any(value.type.is_quantized for value in (*node.operands, *node.outputs))


def random_calls(model: Model, seed: int) -> list[Call]:
    """As ONE calibrates without samples: three, with floats from -5 to 5."""
    rng = np.random.default_rng(seed)

    def spread(array: Array) -> Array:
        return (
            rng.uniform(-5, 5, array.shape).astype(array.dtype)
            if array.dtype.kind == "f"
            else array
        )

    return [Call(c.entry, list(map(spread, c.arrays))) for c in generated_calls(model, seed, 3)]
