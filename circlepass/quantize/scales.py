"""The scale and the zero point of each integer tensor. Tensors that a kernel ties share them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from circlepass.ir import Model, Node, Quantization, TensorType, Value
from circlepass.ops.elementwise import UNBOUNDED
from circlepass.ops.integers import RULES, Kernels, Range, Rule
from circlepass.ops.quantization import grid_of, with_scales
from circlepass.ops.table import CLAMPS, FUSED_CLAMPS
from circlepass.quantize.loops import handed_over
from circlepass.quantize.precisions import DTYPES, Plan, is_data
from circlepass.quantize.running import elements
from circlepass.quantize.states import State
from circlepass.quantize.weights import table_of

ENOUGH_NUMBERS = 1 << 14


class Scales:
    """A tensor has a scale in each type that it is written or read in."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        ranges: Mapping[Value, Range],
        states: Iterable[State],
        kernels: Kernels,
    ) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self._spans: dict[Hashable, Range] = {}
        self._fixed: dict[Hashable, set[Quantization | None]] = {}
        self._ranges, self._plan, self._kernels = ranges, plan, kernels
        nodes = [(node, DTYPES[plan[node]]) for node in model.nodes() if plan.get(node) in DTYPES]
        for node, dtype in nodes:
            for group, own in (
                handed_over(node, plan) if node.subgraphs else self._tied(node, dtype)
            ):
                self._tie([(each, own) for each in group])
        # Firmware copies a state from the output to the input, with no rescaling.
        for pair in states:
            for dtype in {*DTYPES.values()}:
                self._tie([(each, dtype) for each in pair])
        for key in list(self._parent):
            if isinstance(key, tuple) and isinstance(key[0], Value):
                self._widen(key)
        for node, dtype in nodes:
            if fixed := kernels.rule(node.op).result(dtype):
                self._fixed.setdefault(self._root((node.output, dtype)), set()).add(fixed)
        whole = (each for each in nodes if kernels.rule(each[0].op).scale == "whole")
        self._whole = {self._root((node.output, dtype)) for node, dtype in whole}

    def type_of(self, value: Value, dtype: str) -> TensorType:
        root = self._root((value, dtype))
        low, high = self._spans.get(root) or self._range(value, dtype)
        fixed = self._fixed.get(root, set())
        tensor = value.type._replace(dtype=dtype, quant=next(iter(fixed), None))
        grid = grid_of(tensor) if len(fixed) == 1 else None
        if grid and grid.low - grid.step <= low and high <= grid.high + 2 * grid.step:
            return tensor
        factor = self._kernels.int16_headroom if dtype == "INT16" else 1
        return tensor._replace(
            quant=spanning(low * factor, high * factor, dtype, root in self._whole)
        )

    def as_weights(self, value: Value, dtype: str) -> TensorType:
        """For a layer's weights that are computed. In int8 they have no zero point."""
        if dtype != "INT8":
            return self.type_of(value, dtype)
        size = max(map(abs, self._range(value, dtype)))
        return value.type._replace(dtype=dtype, quant=with_scales([size / 127 or 1.0]))

    def _tied(self, node: Node, dtype: str) -> Iterator[tuple[Iterable[Hashable], str]]:
        if self._kernels.rule(node.op).scale == "tied":
            data = [value for value in (*node.operands, *node.outputs) if is_data(value)]
            yield [*data, *filter(None, [variable_of(node)])], dtype

    def _range(self, value: Value, dtype: str) -> Range:
        """Without the numbers that none of its readers tells apart."""
        if value.array is not None:
            return float(value.array.min(initial=0)), float(value.array.max(initial=0))
        low, high = self._ranges.get(value, (0.0, 0.0))
        readers = list(value.users)
        producer = value.producer
        if producer and not self._computes_in(producer, dtype):
            readers = [
                each for each in readers if self._computes_in(each, dtype)
            ]  # a converted copy
        if value.is_output or not readers:
            return low, high
        needed = [_needed(reader, self._kernels.rule(reader.op), dtype) for reader in readers]
        return max(low, min(n[0] for n in needed)), min(high, max(n[1] for n in needed))

    def _computes_in(self, node: Node, dtype: str) -> bool:
        return bool(node.subgraphs) or DTYPES.get(self._plan.get(node, "")) == dtype

    def _widen(self, key: tuple[Value, str]) -> None:
        root, (low, high) = self._root(key), self._range(*key)
        old = self._spans.get(root, (low, high))
        self._spans[root] = min(low, old[0]), max(high, old[1])

    def _root(self, key: Hashable) -> Hashable:
        while (parent := self._parent.get(key, key)) != key:
            self._parent[key] = self._parent[parent]
            key = parent
        return key

    def _tie(self, keys: Sequence[Hashable]) -> None:
        for key in keys:
            self._parent.setdefault(key, key)
            self._parent[self._root(key)] = self._root(keys[0])


def with_headroom(ranges: Mapping[Value, Range], samples: int) -> dict[Value, Range]:
    """Few numbers understate a range: the largest of n normal ones grows as the root of log n."""
    found = dict(ranges)
    for value, (low, high) in ranges.items():
        node, seen = value.producer, max(samples * elements([value]), 16)
        rule = RULES.get(node.op) if node else None
        if seen < ENOUGH_NUMBERS and (node is None or (rule and rule.scale in ("free", "layer"))):
            factor = math.sqrt(math.log(ENOUGH_NUMBERS) / math.log(seen))
            least, most = _clamp_of(node) if node else UNBOUNDED
            found[value] = max(min(low, low * factor), least), min(max(high, high * factor), most)
    return found


def _clamp_of(node: Node) -> Range:
    return CLAMPS.get(node.op, FUSED_CLAMPS.get(node.activation, UNBOUNDED))


def spanning(low: float, high: float, dtype: str, is_whole: bool = False) -> Quantization:
    """Zero is always exact, since padding is."""
    low, high = (min(low, 0.0), max(high, 0.0)) if low or high else (-1.0, 1.0)
    step = max(max(-low, high) / 32767 if dtype == "INT16" else (high - low) / 255, 1e-30)
    step = math.ceil(step) if is_whole else step
    zero_point = 0 if dtype == "INT16" else round(-low / step) - 128 * (dtype == "INT8")
    return with_scales([step], zero_point)


def _needed(reader: Node, rule: Rule, dtype: str) -> Range:
    if rule.saturates_at is None:
        return CLAMPS.get(reader.op, UNBOUNDED)
    limit = rule.saturates_at * (2 if dtype == "INT16" else 1)
    return -limit, limit


def unshare_constants(model: Model) -> None:
    """Or one constant would tie the scales of all its readers, as zeros do an LSTM's two states."""
    for node in (node for node in model.nodes() if node.op in RULES and table_of(node) is None):
        for at, value in enumerate(node.inputs if RULES[node.op].scale == "tied" else ()):
            is_shared = value is not None and len(value.uses) > 1 and is_data(value)
            if node.graph is not None and value and is_shared and value.array is not None:
                node.graph.set_input(node, at, Value.constant(value.array))


def variable_of(node: Node) -> Hashable:
    """What names the resource variable that the operator reads or assigns; else nothing."""
    handle = node.input(0).made_by("VAR_HANDLE") if node.op.endswith("_VARIABLE") else None
    return handle and f"{handle.options['container'] or ''}/{handle.options['shared_name']}"


def users_of_variables(model: Model) -> list[list[Node]]:
    """The operators that read or assign each resource variable."""
    found: dict[Hashable, list[Node]] = {}
    for node in filter(variable_of, model.nodes()):
        found.setdefault(variable_of(node), []).append(node)
    return list(found.values())
