"""Runs two models one after the other, each in an interpreter of its own, as their reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from circlepass.errors import ModelError
from circlepass.ir import Graph, Model, TensorType, Value
from circlepass.rewrite import Operand, build_graph, op
from circlepass.rewrite.build import copy_of
from circlepass.validate.compare import compare_models
from circlepass.validate.runnable import Runnable, runnable
from circlepass.validate.runner import Call, Outputs
from circlepass.validate.sandbox import RunError
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import Comparison, Evidence


class Wiring(NamedTuple):
    """By position. The merged model takes the first's inputs and then the second's own, and gives
    the second's outputs and then those of the first that feed nothing."""

    first_inputs: int
    sources: list[int | None]  # for each input of the second, the output of the first
    spare: list[int]  # outputs of the first

    @staticmethod
    def of(first: Graph, second: Graph, feeds: Mapping[Value, Value]) -> Wiring:
        sources = [first.outputs.index(feeds[v]) if v in feeds else None for v in second.inputs]
        spare = [at for at, value in enumerate(first.outputs) if value not in feeds.values()]
        return Wiring(len(first.inputs), sources, spare)

    @property
    def own_inputs(self) -> int:
        return self.sources.count(None)


def bridged(source: Value, wanted: TensorType) -> Operand | None:
    """The same real numbers in the wanted type. None if that would be a guess."""
    have, result = source.type, wanted.with_shape(source.shape)._replace(ranked=source.type.ranked)
    if have.dtype == wanted.dtype and (have.quant == wanted.quant or have.is_float):
        return source
    if have.has_many_scales or wanted.has_many_scales:
        return None
    if have.is_float and wanted.is_float:
        return op.CAST(source).typed(result)
    if have.is_quantized and wanted.dtype == "FLOAT32":
        return op.DEQUANTIZE(source).typed(result)
    if have.is_quantized and wanted.is_quantized and {have.dtype, wanted.dtype} == _NO_KERNEL:
        return op.QUANTIZE(op.DEQUANTIZE(source)).typed(result)
    if wanted.is_quantized and (have.is_quantized or have.dtype == "FLOAT32"):
        return op.QUANTIZE(source).typed(result)
    is_wider = (have.dtype, wanted.dtype) == ("INT32", "INT64") and not have.quant
    return op.CAST(source).typed(result) if is_wider else None


_NO_KERNEL = {"UINT8", "INT16"}


def equals_in_turn(
    second: Model, wiring: Wiring, merged: Model, first: Model, settings: CompareSettings
) -> Comparison:
    with ExitStack() as stack:
        try:
            models = (first, _between(first, second, wiring), second)
            stages = [stack.enter_context(runnable(each)) for each in models]
        except ModelError as error:
            return Comparison.of(Evidence.FAILED, str(error))
        size = sum(stage.size for stage in stages)
        return compare_models(
            merged, merged, settings, first=_InTurn("", size, stages, wiring, merged)
        )


def _between(first: Model, second: Model, wiring: Wiring) -> Model:
    """LiteRT converts, so that a tie rounds as in the merged model and no step is magnified."""
    pairs = [(at, v.type) for at, v in zip(wiring.sources, second.main.inputs) if at is not None]
    inputs = [Value(first.main.outputs[at].type) for at, _ in pairs]
    terms = [bridged(value, wanted) for value, (_, wanted) in zip(inputs, pairs)]
    return Model([build_graph(inputs, [copy_of(t, t.type) if t in inputs else t for t in terms])])


@dataclass(frozen=True)
class _InTurn(Runnable):
    stages: Sequence[Runnable]
    wiring: Wiring
    merged: Model

    def run(self, calls: Sequence[Call], *how: Any, **more: Any) -> list[Outputs | RunError]:
        if more.get("dry"):  # the kernels must take every stage, or others are tried
            loaded = (stage.run([(None, {})], *how, **more)[0] for stage in self.stages)
            return [next((each for each in loaded if isinstance(each, RunError)), {})] * len(calls)
        (signature,), wiring = self.merged.signatures, self.wiring
        names = [[name for name, _ in side] for side in (signature.inputs, signature.outputs)]
        given = [[a[n] for n in names[0]] if key else [a[i] for i in sorted(a)] for key, a in calls]

        def stage(index: int, before: Sequence[Any], feed: Any) -> list[Outputs | RunError]:
            turns = [turn for turn, each in enumerate(before) if not isinstance(each, RunError)]
            fed: list[Call] = [(None, dict(enumerate(feed(turn)))) for turn in turns]
            outcomes = dict(zip(turns, self.stages[index].run(fed, *how, **more)))
            return [outcomes.get(turn, each) for turn, each in enumerate(before)]

        def for_second(turn: int) -> list[Any]:
            fed, own = iter(between[turn].values()), iter(given[turn][wiring.first_inputs :])
            return [next(own if at is None else fed) for at in wiring.sources]

        first: Any = stage(0, given, lambda turn: given[turn][: wiring.first_inputs])
        between: Any = stage(
            1, first, lambda t: [first[t][at] for at in wiring.sources if at is not None]
        )
        results = stage(2, between, for_second)
        for turn, ((key, _), each) in enumerate(zip(calls, results)):
            if not isinstance(each, RunError):
                arrays = [*each.values(), *(first[turn][at] for at in wiring.spare)]
                results[turn] = dict(zip(names[1] if key else range(len(arrays)), arrays))
        return results
