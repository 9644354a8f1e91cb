"""A run with `--quantize`: the float rewrites, the quantiser, legalisation, and a verdict."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from circlepass.errors import UsageError
from circlepass.formats.metadata import drop_memory_plans
from circlepass.formats.writer import seal
from circlepass.ir import Graph, Model, Value
from circlepass.ir.copy import copy_model
from circlepass.ir.verify import verify
from circlepass.ops.quantization import with_scales
from circlepass.pipeline.classes import compare_classes, labelled
from circlepass.pipeline.device import Candidate
from circlepass.pipeline.legalize import chosen_target, leftovers, legalize
from circlepass.pipeline.registry import DEFAULT, Registry
from circlepass.pipeline.settings import Settings
from circlepass.quantize.consumers import as_integers_need, has_floats, ladder_of
from circlepass.quantize.dataset import Dataset
from circlepass.quantize.precisions import DTYPES
from circlepass.quantize.running import decibels, streamed_noise
from circlepass.quantize.stage import Outcome, Quantizer, Request, needing_it_to_run
from circlepass.quantize.states import keeps_state
from circlepass.report.summary import Report, Summary
from circlepass.rewrite import Context
from circlepass.surgery.io import SideEdits, edit_io
from circlepass.targets import find_target
from circlepass.targets.target import Target
from circlepass.validate.compare import compare_models
from circlepass.validate.entries import InterfaceError, shared_entries
from circlepass.validate.traits import weight_bytes
from circlepass.validate.trial import WHOLE, CompareSettings, Probe
from circlepass.validate.verdict import DIFFERENT, PARTLY_VALIDATED, VALIDATED, Comparison

QUANTIZE = "quantize"
RETRIES_DB = (
    0.0,
    3.0,
    8.0,
    16.0,
    math.inf,
)  # added to the budget in turn, while the verdict misses it
NODE_BYTES = 200  # that a quantised operator and its result take in the file
MAX_UNROLLED_SHARE = 1 / 16  # of the float weights, that more operators may cost
MAX_STEPS = 256  # of a stream whose state is fed back, which runs a call at a time
# What these open up would otherwise stay as it is. The last two are for integers throughout.
OPENING = (
    "expand_fp16_weights",
    "expand_sparse_weights",
    "expand_quantized_weights",
    "inline_composites",
)


def quantized(
    original: Model, settings: Settings, rewritten: Callable[[Settings], Candidate]
) -> Candidate:
    """`rewritten` is a run without the quantiser."""
    mode, how = str(settings.quantize), settings.comparison
    target = chosen_target(settings.target, settings.max_runtime)
    request = Request(ladder_of(mode, target), target, how.seed, settings.progress)
    if mode in DTYPES and not how.inputs:
        raise UsageError(f"--quantize {mode} needs samples to find ranges on: give --inputs")
    first = rewritten(_for_floats(settings))
    if not settings.target and _has_outgrown(original, first.model):
        first = rewritten(replace(_for_floats(settings), lean=True))
    if first.report.validation.status == DIFFERENT:
        return first
    with needing_it_to_run(original):
        data = labelled(first.model, settings)
        if data and mode != "fp16":
            first.report.warnings += data.feed_back() + data.part(how.seed)
        elif data and (problem := data.shortage(1)):
            raise UsageError(problem)
        quantizer = Quantizer(first.model, data, request)
        judge = _Judge(original, first, data, target, settings)
        for extra in RETRIES_DB:
            outcome = quantizer.within(None if how.min_snr is None else how.min_snr + extra)
            found = judge.candidate(outcome)
            verdict = found.report.validation
            if outcome.is_widest or verdict.status != DIFFERENT or verdict.snr is None:
                break
        if data and data.fed_back and verdict.snr is not None and verdict.status != DIFFERENT:
            judge.add_stream(found, data)
    if not settings.validate and outcome.is_widest and how.min_snr is not None:
        found.report.warnings.append(f"it may miss the {how.min_snr:g} dB of --min-snr")
    return found


def _has_outgrown(original: Model, result: Model) -> bool:
    """Unrolling a small loop costs more bytes than quantising saves."""
    before, after = (sum(map(len, model.graphs())) for model in (original, result))
    has_loop = any(node.op == "WHILE" for node in original.nodes())
    return has_loop and (after - before) * NODE_BYTES > MAX_UNROLLED_SHARE * weight_bytes(original)


def _for_floats(settings: Settings) -> Settings:
    """The float rewrites prepare for integers. The user's samples are kept for the quantiser."""
    dtype = DTYPES.get(str(settings.quantize))
    passes, target = settings.passes, settings.target and find_target(settings.target)
    if settings.quantize != "fp16":
        own = [*settings.plugins, DEFAULT] if passes is None else passes
        passes = [*OPENING[: None if dtype else 2], *own]
    if dtype and target and target.fixed_sizes:
        target = as_integers_need(target, dtype)
    comparison = replace(settings.comparison, inputs=(), runtime=None, min_snr=None)
    plain = replace(settings, quantize=None, labels=None, comparison=comparison)
    return replace(plain, passes=passes, target=target or None)


@dataclass
class _Judge:
    original: Model
    floats: Candidate
    data: Dataset | None
    target: Target | None
    settings: Settings
    _comparable: Model | None = None  # the last result, with the float model's interface

    def candidate(self, outcome: Outcome) -> Candidate:
        settings, data, before = self.settings, self.data, self.floats.report
        report = replace(before, quantized=outcome.summary, is_changed=settings.validate)
        report.target, report.options = settings.target_name, settings.options()
        report.requested = [n for n in before.requested if n not in OPENING and settings.passes]
        result, comparable = self._for_target(outcome.model, report)
        self._comparable, report.warnings = comparable, report.warnings + outcome.gaps
        # Where the float rewrites changed the interface, their verdict links it to the original's.
        is_direct = _is_alike(self.original, self.floats.model)
        reference = self.original if is_direct else self.floats.model
        held = tuple(data.records(data.held)) if data else ()
        how = replace(settings.comparison, inputs=held, approximate=[QUANTIZE], fixed_sizes=True)
        if settings.validate:
            report.validation = self._verdict(reference, comparable, how, outcome, is_direct)
        if data and (settings.validate or settings.labels is not None) and self._ran(report):
            report.top_one = compare_classes(self.floats.model, comparable, data, settings.labels)
        on_device = comparable if has_floats(self.target) else result
        return Candidate(result, report, lambda: (reference, on_device, how))

    def add_stream(self, last: Candidate, data: Dataset) -> None:
        """It sets no precision, since the application may well reset the state sooner."""
        assert self._comparable is not None
        verdict, steps = last.report.validation, min(len(data), MAX_STEPS)
        pair, budget = (self.floats.model, self._comparable), self.settings.comparison.min_snr
        snr = decibels(streamed_noise(pair, data.calls(range(steps)), data.fed_back))
        verdict.reason += f"; {snr:.1f} dB over {steps} steps on its own state"
        if verdict.status == VALIDATED and budget is not None and not snr >= budget:
            verdict.status = PARTLY_VALIDATED
            verdict.reason += ", which a higher --min-snr or int16 would raise"

    def _ran(self, report: Report) -> bool:
        return not self.settings.validate or report.validation.snr is not None

    def _for_target(self, model: Model, report: Report) -> tuple[Model, Model]:
        """The model to write, and the same with the interface that the float model has."""
        ctx, target, comparable = Context(model), self.target, model
        if target:
            legalize(ctx, target, Registry(self.settings.plugins), self.settings.skip)
        if not has_floats(target):
            comparable = copy_model(model)
            with ctx.edit.unrestricted():
                _strip_conversions(ctx)
        verify(model)
        report.refusals = leftovers(ctx, target) if target else []
        report.warnings = [*report.warnings, *ctx.warnings, *drop_memory_plans(model)]
        report.applied = dict(Counter(report.applied) + ctx.applied)
        seal(model)
        report.after = Summary.of(model, model.format)
        return model, comparable

    def _verdict(
        self,
        reference: Model,
        result: Model,
        how: CompareSettings,
        outcome: Outcome,
        is_direct: bool,
    ) -> Comparison:
        """On the samples that were held back, and on no others."""
        self.settings.progress("validating")
        data, before = self.data, self.floats.report.validation
        probe = Probe(cases=list(data.stream(data.held))) if data else WHOLE
        verdict = compare_models(reference, result, how, probe)
        verdict.samples = len(data.held) if data else 0
        unseen = "samples that calibration did not see" if outcome.summary.calibrated_on else ""
        with_place(verdict, f"on {(unseen or 'the samples') if data else 'generated inputs'}")
        if verdict.status == DIFFERENT and outcome.at_fault:
            verdict.reason += f"; the layers that harm it most are {', '.join(outcome.at_fault)}"
        if verdict.status == VALIDATED and not (is_direct or before.equal):
            verdict.status, verdict.reason = PARTLY_VALIDATED, f"{verdict.reason}; {before}"
        if verdict.status == VALIDATED and outcome.gaps:
            verdict.status = PARTLY_VALIDATED
            verdict.reason += "; the samples leave a range unknown"
        return verdict


def with_place(verdict: Comparison, where: str) -> Comparison:
    """Say where its figure was measured."""
    figure = verdict.reason.replace(f"{QUANTIZE} changes results on purpose: ", "")
    verdict.reason = figure.replace(" dB", f" dB {where}", 1)
    return verdict


def _strip_conversions(ctx: Context) -> None:
    graph, every = ctx.model.main, SideEdits(integer=[None])
    has_input = any({user.op for user in value.users} == {"QUANTIZE"} for value in graph.inputs)
    has_output = any(value.made_by("DEQUANTIZE") for value in graph.outputs)
    edit_io(ctx, every if has_input else SideEdits(), every if has_output else SideEdits())
    for value in graph.inputs:
        _strip_cast(graph, value)


def _strip_cast(graph: Graph, pixels: Value) -> None:
    """Bytes that are cast to floats and then quantised are a quantised tensor of scale 1."""
    casts = list(pixels.users)
    readers = [user for cast in casts for result in cast.outputs for user in result.users]
    is_plain = pixels.type.dtype in ("UINT8", "INT8") and pixels.type.quant is None
    if is_plain and [{n.op for n in each} for each in (casts, readers)] == [{"CAST"}, {"QUANTIZE"}]:
        graph.retype(pixels, pixels.type._replace(quant=with_scales([1])))
        for user in readers:
            graph.set_input(user, 0, pixels)
        for cast in casts:
            graph.erase(cast)


def _is_alike(a: Model, b: Model) -> bool:
    ends = zip(a.main.inputs + a.main.outputs, b.main.inputs + b.main.outputs)
    if keeps_state(a) != keeps_state(b):
        return False
    with suppress(InterfaceError):
        return bool(shared_entries(a, b)) and all(x.type.admits_shape(y.type) for x, y in ends)
    return False
