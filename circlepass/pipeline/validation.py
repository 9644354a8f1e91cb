"""Joins what the whole model and each rewrite alone showed into one verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from circlepass.errors import UsageError
from circlepass.ir import Model
from circlepass.ops.tensorflow.definitions import is_defined, name_of
from circlepass.pipeline.settings import Settings
from circlepass.report.summary import Report
from circlepass.rewrite import Context, Rewrite, require
from circlepass.surgery.resize import RESIZE
from circlepass.surgery.shapes import PIN_SHAPES
from circlepass.validate import traits
from circlepass.validate.audit import Audit
from circlepass.validate.bisect import Rerun, first_fault
from circlepass.validate.compare import compare_models, interpreter
from circlepass.validate.entries import InterfaceError, shared_entries
from circlepass.validate.runnable import runs_definitions
from circlepass.validate.samples import user_samples
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import (
    DIFFERENT,
    NOT_VALIDATED,
    PARTLY_VALIDATED,
    VALIDATED,
    Comparison,
    Coverage,
    Evidence,
    Fault,
)

# The verdict, from what the whole model showed and how many of the rewrites agreed alone.
# A rewrite that is wrong alone makes it DIFFERENT in every row.
# fmt: off
VERDICTS = {
    #                  all of them       some              none
    Evidence.AGREES:  (VALIDATED,        VALIDATED,        VALIDATED),
    Evidence.CLOSE:   (VALIDATED,        PARTLY_VALIDATED, PARTLY_VALIDATED),
    Evidence.PART:    (PARTLY_VALIDATED, PARTLY_VALIDATED, PARTLY_VALIDATED),
    Evidence.SILENT:  (VALIDATED,        PARTLY_VALIDATED, NOT_VALIDATED),
    Evidence.REFUSED: (PARTLY_VALIDATED, PARTLY_VALIDATED, NOT_VALIDATED),
    Evidence.FAILED:  (NOT_VALIDATED,    NOT_VALIDATED,    NOT_VALIDATED),
    Evidence.DIFFERS: (DIFFERENT,        DIFFERENT,        DIFFERENT),
}
# fmt: on
ALL, SOME, NONE = range(3)


class Validation:
    """`attach` it to the context of a run, and `conclude` when the passes are done."""

    def __init__(self, original: Model, settings: Settings, rerun: Rerun) -> None:
        interpreter.start()
        self.original, self.settings, self.rerun = original, settings, rerun
        self.how = replace(settings.comparison, progress=settings.progress, has_audit=True)
        # A run needs the weights and the result's copy of them in memory at once.
        is_too_big = 2 * traits.weight_bytes(original) > traits.memory_bytes()
        self.skips_whole = is_too_big and not self.how.inputs
        is_needed = settings.validate_each or is_too_big or traits.blind_spot(original)
        self.audit = Audit(self.how) if is_needed else None

    def attach(self, ctx: Context) -> None:
        if self.audit is not None:
            self.audit.attach(ctx)

    def conclude(self, ctx: Context, report: Report) -> None:
        self.how = replace(self.how, approximate=ctx.expect.approximate)
        whole = self._compare(ctx)
        self._check_pinned_shapes(ctx, whole)
        if whole.snr is not None and whole.status != DIFFERENT:
            whole = self._fault_of_exact_passes(ctx) or whole
        report.is_changed = bool(+ctx.applied) or _edits(ctx.model) != _edits(self.original)
        report.validation = verdict = self._verdict(ctx, whole, report.is_changed)
        if ctx.expect.is_guessed and verdict.equal:
            verdict.status = PARTLY_VALIDATED
        if ctx.expect.reset_state and verdict.equal:
            verdict.reason = _joined("only from a reset state at each call", verdict.reason)
        if verdict.status in (VALIDATED, PARTLY_VALIDATED):
            stand_ins = (
                f"{n.title} ran as its reference" for n in ctx.model.nodes() if n.reference
            )
            remarks = dict.fromkeys([*ctx.expect.remarks, *stand_ins, self._defined(verdict)])
            verdict.reason = _joined(*remarks, verdict.reason)

    def _defined(self, verdict: Comparison) -> str:
        if not (verdict.outputs or verdict.coverage) or not runs_definitions(self.original):
            return ""
        names = dict.fromkeys(name_of(n) for n in self.original.nodes() if is_defined(n))
        return f"with NumPy for TensorFlow's {', '.join(names)}"

    def comparable(self, ctx: Context) -> tuple[Model, Model, CompareSettings]:
        """A reference with the interface of the result as it is written, and how to compare them.

        A device must get no adapter's operators. So where one wraps the result, the reference is
        the result itself, which LiteRT has compared with the original.
        """
        original, result, how = self._comparable(ctx, self.how)
        if result is ctx.model:
            return original, result, how
        how = replace(how, approximate=())
        alone = ctx.model, ctx.model
        return *alone, how if _take(*alone, how) else replace(how, inputs=())

    def _comparable(
        self, ctx: Context, how: CompareSettings
    ) -> tuple[Model, Model, CompareSettings]:
        expect = ctx.expect
        original, result = expect.reference or self.original, ctx.model
        for adapter in reversed(expect.adapters):
            original, result = adapter(original, result)
        how = replace(how, reset_state=expect.reset_state, fixed_sizes=expect.fixed_sizes)
        return original, result, how

    def _compare(self, ctx: Context) -> Comparison:
        if self.skips_whole:
            whole = Comparison.of(Evidence.SILENT, "it is too big to run twice in this memory")
        else:
            whole = self._compare_through_reference(ctx)
        has_budget = self.how.approximate and self.how.min_snr is not None
        if has_budget and whole.status == NOT_VALIDATED:  # no rewrite alone can show it met
            unknown = f"the error of {', '.join(self.how.approximate)} cannot be held to --min-snr"
            return Comparison.of(Evidence.FAILED, _joined(whole.reason, unknown))
        return whole

    def _compare_through_reference(self, ctx: Context) -> Comparison:
        """The user's samples are for the result or, if they fit only that, for the original."""
        if ctx.expect.premise is None:
            return compare_models(*self._comparable(ctx, self.how))
        given = self.how.inputs
        is_for_result = _take(*self._comparable(ctx, self.how)) or not _take(
            self.original, self.original, self.how
        )
        self.how = replace(self.how, inputs=given if is_for_result else ())
        how = replace(self.how, inputs=() if is_for_result else given, approximate=())
        premise: Comparison = ctx.expect.premise(self.original, replace(how, fixed_sizes=True))
        if premise.status in (DIFFERENT, NOT_VALIDATED):
            return premise
        whole = compare_models(*self._comparable(ctx, self.how))
        whole.samples = max(whole.samples, premise.samples)
        is_weaker = whole.evidence is Evidence.AGREES and premise.evidence is not Evidence.AGREES
        return replace(premise, samples=whole.samples) if is_weaker else whole

    def _check_pinned_shapes(self, ctx: Context, whole: Comparison) -> None:
        """Shapes at which the model does not run are the user's to correct."""
        if not (ctx.applied[RESIZE] or (ctx.applied[PIN_SHAPES] and not ctx.expect.adapters)):
            return
        if whole.evidence is Evidence.REFUSED:
            is_refused = not self._alone(ctx.model).outputs
        else:  # some signature may run only at other shapes
            is_part = whole.evidence is Evidence.PART
            is_refused = is_part and len(self._alone(self.original).outputs) > len(whole.outputs)
        if is_refused:
            cause = whole.reason.replace("the original", "it")
            raise UsageError(f"{self.original.label}: at the pinned shapes {cause}")

    def _fault_of_exact_passes(self, ctx: Context) -> Comparison | None:
        """The budget is for the passes that approximate. Without them the tolerance must hold."""
        approximate = self.how.approximate
        if not (+ctx.applied).keys() - approximate:
            return None

        def veto(rewrite: Rewrite) -> None:
            require(rewrite.pass_name not in approximate, "it approximates")

        def rerun(hook: Callable[[Context], None]) -> Context:
            def attach(exact: Context) -> None:
                exact.guards.append(veto)
                hook(exact)

            return self.rerun(attach)

        how = replace(self.how, approximate=())
        found = compare_models(*self._comparable(rerun(lambda _: None), how))
        if found.status != DIFFERENT:
            return None
        return replace(found, fault=self._first_fault(found, rerun, how))

    def _verdict(self, ctx: Context, whole: Comparison, is_changed: bool) -> Comparison:
        if not is_changed and whole.evidence is Evidence.SILENT:
            reason = _joined("no pass changed it", whole.reason)
            return replace(whole, status=VALIDATED, reason=reason, by_rewrite=True)
        is_enough = whole.evidence is Evidence.AGREES and not whole.weakness and self.audit is None
        if is_enough or not is_changed:
            return whole
        coverage, fault = self._audited(ctx)
        if fault is not None:
            is_seen = whole.status == DIFFERENT
            reason = whole.reason if is_seen else "found by validating each rewrite alone"
            return replace(whole, status=DIFFERENT, reason=reason, coverage=coverage, fault=fault)
        status = VERDICTS[whole.evidence][self._share_checked(coverage)]
        by_rewrite = status == VALIDATED and whole.evidence is Evidence.SILENT
        verdict = replace(whole, status=status, coverage=coverage, by_rewrite=by_rewrite)
        self._explain(ctx, verdict, coverage)
        return verdict

    def _share_checked(self, coverage: Coverage) -> int:
        """What approximates on purpose answers to the budget instead."""
        excused = self.how.approximate if self.how.min_snr is not None else ()
        if all(name in excused for name, _ in coverage.unchecked):
            return ALL
        return SOME if coverage.cases else NONE

    def _explain(self, ctx: Context, verdict: Comparison, coverage: Coverage) -> None:
        """Add to the line. The status stays as it is."""
        is_unrun = verdict.evidence in (Evidence.SILENT, Evidence.REFUSED) and not verdict.outputs
        if verdict.status == DIFFERENT and verdict.snr is None and not verdict.fault:
            verdict.fault = self._first_fault(verdict, self.rerun, self.how)
        elif verdict.evidence is Evidence.AGREES and ctx.expect.adapters and not coverage.checked:
            verdict.coverage = None  # a change of the interface has no region
        elif verdict.evidence is Evidence.AGREES:
            verdict.reason = _joined("end to end", verdict.reason)
        elif is_unrun and not (verdict.equal or self.skips_whole):
            verdict.reason = _joined(verdict.reason, self._whether_it_runs(ctx.model))

    def _audited(self, ctx: Context) -> tuple[Coverage, Fault | None]:
        if self.audit is not None:
            return self.audit.finish()
        audit = Audit(self.how)
        if self.rerun(audit.attach).applied == ctx.applied:
            return audit.finish()
        coverage = Coverage()
        for name, count in (+ctx.applied).items():
            coverage.unchecked[name, "a second run made other rewrites"] = count
        return coverage, None

    def _first_fault(self, whole: Comparison, rerun: Rerun, how: CompareSettings) -> Fault | None:
        """The whole model differs, though no rewrite was found wrong alone."""

        def difference(partial: Context) -> Comparison | None:
            found = compare_models(*self._comparable(partial, how))
            is_other_kind = found.only_numbers and not whole.only_numbers
            return found if found.status == DIFFERENT and not is_other_kind else None

        self.how.progress("looking for the rewrite at fault")
        return first_fault(rerun, difference)

    def _alone(self, model: Model) -> Comparison:
        how = replace(self.how, inputs=(), approximate=(), fixed_sizes=True)
        return compare_models(model, model, how)

    def _whether_it_runs(self, result: Model) -> str:
        alone = self._alone(result)
        return "the result runs" if alone.outputs else alone.reason.replace("original", "result")


def _take(a: Model, b: Model, how: CompareSettings) -> bool:
    """Whether the models take the user's samples."""
    try:
        user_samples(how.inputs, shared_entries(a, b))
    except (UsageError, InterfaceError):
        return False
    return True


def _edits(model: Model) -> int:
    return sum(graph.edits for graph in model.graphs())


def _joined(*clauses: str) -> str:
    return "; ".join(filter(None, clauses))
