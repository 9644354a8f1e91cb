"""The last stage of one-quantize. LiteRT runs none of ONE's schemes, so a simulation is judged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from circlepass.errors import UsageError
from circlepass.formats.metadata import drop_memory_plans
from circlepass.formats.writer import seal
from circlepass.ir import Model
from circlepass.ir.copy import copy_model
from circlepass.ir.verify import verify
from circlepass.ops.table import CONVERSIONS
from circlepass.pipeline.device import Candidate
from circlepass.pipeline.quantizing import QUANTIZE, RETRIES_DB, with_place
from circlepass.pipeline.settings import Settings
from circlepass.quantize.dataset import MIN_SAMPLES, Dataset
from circlepass.quantize.gaps import gaps
from circlepass.quantize.one.metrics import evaluation
from circlepass.quantize.one.quantizer import OneQuantizer, random_calls
from circlepass.quantize.one.request import Request
from circlepass.quantize.precisions import FLOAT
from circlepass.quantize.running import Call
from circlepass.quantize.simulation import simulated
from circlepass.quantize.stage import needing_it_to_run
from circlepass.report.summary import Report, Summary
from circlepass.rewrite import Context
from circlepass.surgery.io import SideEdits, edit_io
from circlepass.targets import find_target
from circlepass.validate.compare import compare_models
from circlepass.validate.runtimes import run_on
from circlepass.validate.sources import Records, blamed_on
from circlepass.validate.trial import WHOLE, Probe
from circlepass.validate.verdict import DIFFERENT, PARTLY_VALIDATED, VALIDATED, Comparison


@dataclass
class _Run:
    floats: Model
    report: Report
    settings: Settings

    def data(self, records: Records) -> Dataset | None:
        return Dataset(self.floats, records, self.settings.progress) if records else None

    def judge(
        self, result: Model, data: Dataset | None, where: str, has_budget: bool = True
    ) -> None:
        """On the samples that are held, or else on generated inputs."""
        if not self.settings.validate:
            return
        how = replace(self.settings.comparison, inputs=(), approximate=[QUANTIZE], fixed_sizes=True)
        how = how if has_budget else replace(how, min_snr=None)
        probe = Probe(cases=list(data.stream(data.held))) if data else WHOLE
        simulation = _simulated(result)
        verdict = with_place(
            compare_models(self.floats, simulation, how, probe), f"in simulation {where}"
        )
        verdict.samples = len(data.held) if data else 0
        self.report.validation = verdict

    def ask_onert(self, result: Model, data: Dataset | None) -> None:
        """`result` has float ends. Where onert takes it, it must give what the simulation does."""
        onert, verdict = find_target("onert"), self.report.validation
        if verdict.status == DIFFERENT or not verdict.outputs:
            return
        if refusals := list(onert.refusals(result)):
            refusal = min(refusals, key=lambda each: each.node.op in CONVERSIONS)
            self.report.notes.append(f"onert's CPU does not take {refusal.node}: {refusal.reason}")
        elif onert.runtime and onert.runtime.is_installed:
            given = tuple(data.records(data.held)) if data else ()
            how = replace(self.settings.comparison, inputs=given, approximate=[QUANTIZE])
            verdict.runs = [
                run_on(onert.runtime, _simulated(result), result, replace(how, fixed_sizes=True))
            ]
            if verdict.runs[0].blames_the_model:
                _weaken(verdict, "")

    def candidate(self, result: Model) -> Candidate:
        verify(result)
        result.format, report = "circle", self.report
        report.warnings += drop_memory_plans(result)
        seal(result)
        report.after, report.is_changed = Summary.of(result, "circle"), self.settings.validate
        return Candidate(result, report, lambda: (self.floats, result, self.settings.comparison))


def _simulated(model: Model) -> Model:
    with blamed_on(model.label):
        return simulated(model)


def _weaken(verdict: Comparison, why: str) -> None:
    verdict.status = PARTLY_VALIDATED if verdict.status == VALIDATED else verdict.status
    verdict.reason = "; ".join(filter(None, [why, verdict.reason]))


def quantize_as_one(request: Request, first: Candidate, settings: Settings) -> Candidate:
    run, seed = _Run(first.model, first.report, settings), settings.comparison.seed
    first.report.requested = []
    quantizer = OneQuantizer(first.model, request)
    with needing_it_to_run(first.model):
        data, tests = run.data(request.samples), run.data(request.tests)
        if data is None and request.is_mixed:
            raise UsageError("--ampq needs --input_data")

        def calls(given: Dataset | None) -> Callable[[], Iterator[Call]]:
            if given is None:
                return lambda: iter(random_calls(first.model, seed))
            return lambda: given.calls(range(len(given)))

        others = tests if {*request.tests.files}.isdisjoint(request.samples.files) else None
        unseen = _rehearsal(run, quantizer, data, others) if data else None
        source = quantizer.source(calls(data))
        result = quantizer.built(source)
        _judge_whole(run, result, data, others, unseen)
        for gap in gaps(quantizer.model, quantizer.plan, source.ranges, source.ranges):
            _weaken(run.report.validation, gap)
        run.ask_onert(result, others or data)
        if request.metrics:
            lines = evaluation(first.model, _simulated(result), calls(tests), request.metrics)
            run.report.notes += [*lines, *["those are on random numbers"] * (tests is None)]
    counts = Counter(each for each in quantizer.plan.values() if each != FLOAT).most_common()
    run.report.notes.insert(0, f"operators in {', '.join(f'{n}: {c:,}' for n, c in counts)}")
    return run.candidate(_with_integer_ends(result, quantizer))


def _rehearsal(
    run: _Run, quantizer: OneQuantizer, data: Dataset, tests: Dataset | None
) -> Comparison | None:
    """ONE calibrates on every sample, so the figure is that of a run which is given fewer."""
    settings, is_mixed = run.settings, quantizer.request.is_mixed
    if not is_mixed and (tests or data.shortage(MIN_SAMPLES) or not settings.validate):
        return None
    run.report.warnings += data.part(settings.comparison.seed)
    source = quantizer.source(lambda: data.calls(sorted(data.fitting + data.tuning)))
    budget = settings.comparison.min_snr
    for extra in RETRIES_DB if is_mixed else RETRIES_DB[:1]:
        if is_mixed:
            tuning, aim = list(data.calls(data.tuning)), None if budget is None else budget + extra
            quantizer.mix(source, tuning, aim, settings.progress)
        run.judge(quantizer.built(source), data, "on samples held back from a first calibration")
        if run.report.validation.status != DIFFERENT:
            break
    return None if tests else run.report.validation


def _judge_whole(
    run: _Run, result: Model, data: Dataset | None, tests: Dataset | None, unseen: Comparison | None
) -> None:
    if tests:
        run.judge(result, tests, "on --test_data")
    elif unseen:  # what is written must pass too, but its own figure would flatter it
        run.judge(result, data, "on its own samples")
        if unseen.status == DIFFERENT or run.report.validation.status != DIFFERENT:
            run.report.validation = unseen
    elif run.settings.validate:
        run.judge(result, data, "on its own samples" if data else "on generated inputs", False)
        how = "too few samples to hold some back" if data else "random numbers"
        _weaken(run.report.validation, f"calibrated on {how}, so the accuracy is unknown")


def _with_integer_ends(result: Model, quantizer: OneQuantizer) -> Model:
    ctx, old = Context(copy_model(result)), quantizer.model.main
    sides = (old.inputs, quantizer.input_types), (old.outputs, quantizer.output_types)
    names = [
        [v.name for v in side if types.get(v, "float32") != "float32"] for side, types in sides
    ]
    inputs, outputs = (SideEdits(integer=list(dict.fromkeys(each))) for each in names)
    with ctx.edit.unrestricted():
        edit_io(ctx, inputs, outputs)
    return ctx.model


def convert_as_one(
    conversion: Callable[[Model], Model],
    has_budget: bool,
    samples: Records,
    first: Candidate,
    settings: Settings,
) -> Candidate:
    """Both models are simulated, since the first may be quantised too."""
    run = _Run(_simulated(first.model), first.report, settings)
    with blamed_on(first.model.label):
        result = conversion(first.model)
    data = run.data(samples)
    run.judge(result, data, "on the samples" if data else "on generated inputs", has_budget)
    return run.candidate(result)
