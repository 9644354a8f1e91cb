"""Validates each rewrite alone, as it is made."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from circlepass.ir import Model
from circlepass.ops.table import has_effects
from circlepass.rewrite import Context
from circlepass.rewrite.commit import Rewrite
from circlepass.rewrite.edits import INTERFACE
from circlepass.validate import traits
from circlepass.validate.compare import compare_models
from circlepass.validate.inputs import KINDS, SPREADS, Sizes
from circlepass.validate.measure import DEFAULT_RTOL, Difference
from circlepass.validate.regions import Region, cut
from circlepass.validate.trial import CompareSettings, Probe
from circlepass.validate.verdict import DIFFERENT, Comparison, Coverage, Fault, worst_of

# A rule may rely on what feeds its match. A region that fails alone is tried with this many of
# those nodes.
CONTEXTS = (8, 400)
ALONE = Probe(
    kinds=(*KINDS, *SPREADS),
    sizes=[Sizes(*pair) for pair in [(2, 5), (3, 3), (1, 6), (2, 2), (1, 1), (2, 32)]],
    xnnpack=False,
    is_region=True,
    heavy_above=1 << 19,
)
SHARED_STATE = frozenset({"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"})


class _Finding(NamedTuple):
    pass_name: str
    error: Difference | None = None
    gap: str = ""  # why it could not be checked
    fault: Fault | None = None
    keeps_state: bool = False  # it agrees only if the state is reset between calls


class Audit:
    """Attach it to a context before the passes run, and call `finish` after them."""

    def __init__(self, settings: CompareSettings) -> None:
        self._settings = replace(
            settings,
            inputs=(),
            approximate=(),
            fixed_sizes=True,
            has_audit=False,
            progress=lambda _: None,
        )
        self._progress = settings.progress
        self._cases: dict[bytes, _Finding] = {}
        self._findings: list[_Finding] = []
        self._pending = _Finding("")
        self._at_fault: set[str] = set()

    def attach(self, ctx: Context) -> None:
        self._ctx = ctx
        ctx.guards.append(self._guard)
        ctx.observers.append(self._observe)

    def finish(self) -> tuple[Coverage, Fault | None]:
        """What was covered, and the first rewrite at fault."""
        findings = [self._as_expected(finding) for finding in self._findings]
        coverage = Coverage(cases=len(self._cases))
        coverage.worst = worst_of(finding.error for finding in findings)
        for finding in findings:
            if finding.gap or finding.fault:
                coverage.unchecked[finding.pass_name, finding.gap or "it is at fault"] += 1
            else:
                coverage.checked[finding.pass_name] += 1
        coverage.unchecked += self._ctx.edit.doubts
        # What else was counted are edits that the engine found unable to change a result.
        heard = Counter(finding.pass_name for finding in findings)
        heard.update(name for name, _ in self._ctx.edit.doubts.elements())
        coverage.checked += self._ctx.applied - heard
        return coverage, next((finding.fault for finding in findings if finding.fault), None)

    def _as_expected(self, finding: _Finding) -> _Finding:
        """Passes say what they change on purpose only once they have run."""
        name, expect = finding.pass_name, self._ctx.expect
        if name in expect.approximate and (finding.fault or finding.gap):
            return _Finding(name, finding.error, "it changes results on purpose")
        if (name, INTERFACE) in self._ctx.edit.doubts and (finding.fault or finding.gap):
            return _Finding(name, gap=INTERFACE)
        return _Finding(name) if finding.keeps_state and expect.reset_state else finding

    def _guard(self, rewrite: Rewrite) -> None:
        self._progress(f"validating a rewrite of {rewrite.pass_name}")
        self._pending = self._check(rewrite)

    def _observe(self, rewrite: Rewrite) -> None:
        """A later guard may still have declined what `_guard` saw."""
        self._findings.append(self._pending)
        if self._pending.fault and not self._pending.keeps_state:
            self._at_fault.add(rewrite.pass_name)

    def _check(self, rewrite: Rewrite) -> _Finding:
        name, nodes = rewrite.pass_name, [*rewrite.removed, *rewrite.added]
        if name in self._at_fault:
            return _Finding(name, gap="it follows a fault")
        if not rewrite.old and not any(map(has_effects, nodes)):
            return _Finding(name)  # only dead code went
        if any(node.op in SHARED_STATE for node in nodes):
            return _Finding(name, gap="its state lies outside the region")
        region = cut(rewrite, self._ctx.model.format)
        key = region.fingerprint()
        if key in self._cases:
            return self._cases[key]._replace(pass_name=name)
        comparison = self._compare(region)
        if not comparison.equal:  # then the outcome depends on more than the region: no caching
            region, comparison = self._in_context(rewrite, region, comparison)
            key = region.fingerprint()
        finding = self._finding(rewrite, region, comparison)
        if comparison.equal:
            self._cases[key] = finding
        return finding

    def _in_context(
        self, rewrite: Rewrite, region: Region, comparison: Comparison
    ) -> tuple[Region, Comparison]:
        """The smallest region that agrees, else the smallest that differs."""
        size = len(region.before.main)
        for context in CONTEXTS:
            # Weights would only keep the inputs that show a fault from reaching it.
            wider = cut(rewrite, self._ctx.model.format, context, comparison.status != DIFFERENT)
            if len(wider.before.main) + len(wider.after.main) == size + len(region.after.main):
                continue
            second = self._compare(wider)
            if comparison.status != DIFFERENT:
                if second.equal or second.status == DIFFERENT:
                    region, comparison = wider, second
            # Context also damps a real fault, so it must take the error away, not just shrink it.
            elif second.equal and all(e.error <= DEFAULT_RTOL for e in second.outputs.values()):
                region, comparison = wider, second
            if comparison.equal:
                break
        return region, comparison

    def _compare(self, region: Region, reset_state: bool = False) -> Comparison:
        # XNNPACK runs some composites from their attributes, and not from their decomposition.
        has_composite = any(node.op == "STABLEHLO_COMPOSITE" for node in region.after.main.nodes)
        settings = replace(self._settings, reset_state=reset_state)
        probe = ALONE._replace(xnnpack=has_composite)
        if traits.work(region.before) > probe.heavy_above:
            has_edges = bool(traits.blind_spot(region.before))
            probe = probe._replace(kinds=("normal", "large"), edges=has_edges, xnnpack=True)
        return compare_models(*region, settings, probe)

    def _finding(self, rewrite: Rewrite, region: Region, comparison: Comparison) -> _Finding:
        name = rewrite.pass_name
        if comparison.equal:
            return _Finding(name, comparison.worst)
        if comparison.status != DIFFERENT:
            return _Finding(name, gap=comparison.reason.replace("the original", "what it replaced"))
        fault = blame(rewrite, comparison, region.before)
        has_state = any(has_effects(node) for model in region for node in model.nodes())
        keeps_state = has_state and self._compare(region, reset_state=True).equal
        return _Finding(name, comparison.worst, fault=fault, keeps_state=keeps_state)


def blame(rewrite: Rewrite, comparison: Comparison, example: Model | None = None) -> Fault:
    """Name the rewrite, and of the tensors that it replaced the first that differs."""
    wrong = [name for name, error in comparison.outputs.items() if error.severity > 1]
    names = [value.name or "(unnamed)" for value in rewrite.old]
    tensor = next((name for name in names if name in wrong), names[0] if names else "(none)")
    worst = comparison.worst
    problem = comparison.reason
    if worst is not None and worst.severity > 1:
        problem = worst.mismatch or f"it is off by {worst}"
    return Fault(rewrite.pass_name, problem, rewrite.root.title, tensor, example)
