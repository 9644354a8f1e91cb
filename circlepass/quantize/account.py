"""What became of each layer: its precision and the reason, its size, and its error."""

from __future__ import annotations

import math
from collections.abc import Iterable

from circlepass.ir import Node, Value
from circlepass.ops.integers import RULES
from circlepass.ops.table import CONVERSIONS, PRODUCTS
from circlepass.quantize.build import Source
from circlepass.quantize.precisions import DTYPES, FLOAT, Plan, is_data
from circlepass.quantize.running import MAX_ELEMENTS_AT_ONCE, Meter, decibels, elements
from circlepass.quantize.search import Search
from circlepass.quantize.weights import table_of
from circlepass.report.quantization import Layer

MAX_CALLS = 8  # on which the layers' errors are measured
_BITS = {FLOAT: 32, "fp16": 16, "int4": 4.5, "dynamic": 8, "int8": 8, "int16": 8}


def layers_of(search: Search, source: Source, plan: Plan) -> list[Layer]:
    mode, narrowest = search.ladder[0], search.all_at(search.ladder[0])
    nodes = [n for n in plan if narrowest[n] != FLOAT or (mode in DTYPES and _is_arithmetic(n))]
    noises = _noises(search, source, plan, nodes)

    def layer(node: Node) -> Layer:
        precision, result = plan[node], _result(node)
        why = "for accuracy" if precision != narrowest[node] else _why_not(search, node, mode)
        return Layer(
            node.title,
            result.name if result else None,
            precision,
            _bytes(node, FLOAT),
            _bytes(node, precision),
            _finite_decibels(noises.get(result)),
            _finite_decibels(search.harms.get(node)),
            why * (precision != mode),
        )

    return list(map(layer, nodes))


def _finite_decibels(noise: float | None) -> float | None:
    return round(decibels(noise), 1) if noise and math.isfinite(noise) else None


def _result(node: Node) -> Value | None:
    return next(filter(is_data, node.outputs), None)


def _noises(
    search: Search, source: Source, plan: Plan, nodes: list[Node]
) -> dict[Value | None, float]:
    """Of the results in the first graph that is called, as many as fit in memory; layers first."""
    entry = search.meter.calls[0].entry
    graph, room = source.model.entries[entry], MAX_ELEMENTS_AT_ONCE
    watched: list[Value] = []
    for node in sorted(nodes, key=lambda node: node.op not in PRODUCTS):
        if node.graph is graph and (value := _result(node)) and elements([value]) <= room:
            watched.append(value)
            room -= elements([value])
    count = min(MAX_ELEMENTS_AT_ONCE // max(elements(watched), 1), MAX_CALLS)
    calls = [call for call in search.meter.calls if call.entry == entry][:count]
    if not watched:
        return {}
    meter = Meter(source.build({}, search.how, watched), calls, search.meter.delegated)
    found = meter.noises(source.build(plan, search.how, watched)) or {}
    return {watched[at]: noise for (_, at), noise in found.items()}


def _is_arithmetic(node: Node) -> bool:
    return node.op not in CONVERSIONS and any(map(is_data, (*node.operands, *node.outputs)))


def _why_not(search: Search, node: Node, mode: str) -> str:
    if mode not in DTYPES:
        is_layer = search.all_at(mode)[node] == "dynamic"
        return (
            "since only matrices of whole blocks take int4" if is_layer else "since it is no layer"
        )
    rule, choices = RULES.get(node.op), search.choices
    if rule is None or DTYPES[mode] not in rule.dtypes:
        return f"since LiteRT has no {mode} kernel"
    if choices.target and not choices.target.has(node.op, DTYPES[mode]):
        return f"since {choices.target.title} has no {mode} kernel"
    if choices.target and (node, mode) in choices.refused:
        return f"since {choices.target.title} refuses this form in {mode}"
    return "since no sample reached it, or its operands do not suit integers"


def _bytes(node: Node, precision: str) -> int:
    """Of its weights, with a block's scale, or else of its float constants."""
    table = table_of(node)
    floats: Iterable[Value] = (v for v in node.operands if v.is_constant and is_data(v))
    bits = 16 if precision == "int16" and not table else _BITS[precision]
    return math.ceil(sum(value.type.size for value in ([table] if table else floats)) * bits / 8)
