"""Which cases a trial runs: the user's, ordinary ones at two sizes, edges, and resized inputs.

Loading a model takes time in proportion to all its signatures, so they go through each round
together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from circlepass.errors import UsageError
from circlepass.validate import edges, inputs
from circlepass.validate.cases import Case, Role
from circlepass.validate.entries import Entry
from circlepass.validate.samples import user_samples
from circlepass.validate.sandbox import RunCutShortError, RunTimeoutError
from circlepass.validate.trial import Trial

MAX_HELD_ELEMENTS = 1 << 26  # of the outputs of the samples that run in one go
ELEMENTS_IF_OPEN = 1 << 20
CALLS_FOR_A_RATIO = 13  # more of them, since a variance from three numbers says little


@dataclass
class _Progress:
    """Of one entry."""

    entry: Entry
    seen: dict[str, set[int]]  # the sizes at which each kind of open dimension has run
    sizes: list[inputs.Sizes] = field(default_factory=list)  # that have run
    ran: list[Case] = field(default_factory=list)
    failures: list[Exception] = field(default_factory=list)

    def needs(self, sizes: inputs.Sizes) -> bool:
        if any(isinstance(error, RunTimeoutError) for error in self.failures):
            return False
        is_new = (len(had) < 2 and getattr(sizes, k) not in had for k, had in self.seen.items())
        return not self.sizes or any(is_new)


def run_all(trial: Trial) -> int:
    """Returns how many of the user's samples ran. Raises UsageError unless all do."""
    if trial.probe.cases:
        trial.run(list(trial.probe.cases))
        return 0
    count, sampled = _run_given(trial)
    entries = [
        _Progress(entry, {axis: set() for axis in inputs.open_axes(entry)})
        for entry in trial.entries.values()
    ]
    _run_ordinary(trial, entries)
    for each in entries:
        _note_gaps(trial, each, has_samples=each.entry.key in sampled)
    running = [each for each in entries if each.sizes]
    _run_uneven(trial, running)
    if not trial.is_heavy:
        trial.settings.progress("validating at the edges")
        trial.run([case for each in running for case in _edges(trial, each.entry, each.sizes[0])])
    if not trial.settings.fixed_sizes:
        _run_resized(trial, running)
    if trial.pair.has_state and len(running) > 1:
        _run_in_turn(trial, running)
    return count


def _run_given(trial: Trial) -> tuple[int, set[str | None]]:
    settings = trial.settings
    samples = user_samples(settings.inputs, list(trial.entries.values()), not settings.fixed_sizes)
    cases = [
        Case(key, arrays, Role.GIVEN, sample.label, sample.rows)
        for sample in samples
        for key, arrays in sample.calls.items()
    ]
    for batch in _batches(trial, cases):
        settings.progress(f"validating on {batch[0].label}")
        for case, error in trial.run(batch).items():
            raise UsageError(f"{trial.model.label}: it does not run on {case.label}: {error}")
    return sum(sample.rows for sample in samples), {case.key for case in cases}


def _batches(trial: Trial, cases: list[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    held = 0
    for case in cases:
        batch.append(case)
        outputs = trial.entries[case.key].outputs.values()
        held += sum(v.type.size if v.type.is_static else ELEMENTS_IF_OPEN for v in outputs)
        if held > MAX_HELD_ELEMENTS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _ordinary(trial: Trial, entry: Entry, sizes: inputs.Sizes, role: Role) -> list[Case]:
    kinds = list(trial.probe.kinds)
    if trial.settings.approximate and not trial.is_heavy:
        kinds += ["normal"] * CALLS_FOR_A_RATIO
    samples = inputs.generate(entry, sizes, trial.settings.seed, kinds)
    return [Case(entry.key, arrays, role, f"{k} inputs") for k, arrays in zip(kinds, samples)]


def _run_ordinary(trial: Trial, entries: Sequence[_Progress]) -> None:
    """Try sizes until each open dimension has run at two."""
    trial.settings.progress("validating")
    choices = [inputs.sizes_to_try(each.entry, trial.probe.sizes) for each in entries]
    for turn in range(max(map(len, choices), default=0)):
        attempts = []
        for each, sizes in zip(entries, choices):
            if turn < len(sizes) and each.needs(sizes[turn]):
                try:
                    cases = _ordinary(trial, each.entry, sizes[turn], Role.ORDINARY)
                    if trial.is_heavy and not each.sizes:  # which saves loading it again
                        cases += _edges(trial, each.entry, sizes[turn])
                    attempts.append((each, sizes[turn], cases))
                except inputs.NoInputsError as error:
                    each.failures.append(error)
        failures = trial.run([case for _, _, cases in attempts for case in cases])
        for each, size, tried in attempts:
            cases = [case for case in tried if not case.role.is_optional]
            if failed := [failures[case] for case in cases if case in failures]:
                each.failures += failed
                continue
            each.sizes.append(size)
            each.ran = cases
            for axis, had in each.seen.items():
                had.add(getattr(size, axis))


def _note_gaps(trial: Trial, progress: _Progress, has_samples: bool) -> None:
    where = "the original" if len(trial.entries) == 1 else f"{progress.entry} of the original"
    if not progress.sizes and not has_samples:
        trial.gaps.append(f"{where} does not run: {progress.failures[0]}")
        trial.is_cut_short |= any(isinstance(e, RunCutShortError) for e in progress.failures)
    elif progress.sizes and any(len(had) < 2 for had in progress.seen.values()):
        trial.notes.append(f"{where} runs at only one size of an open dimension")
        trial.weakness = trial.notes[-1]


def _run_uneven(trial: Trial, running: Iterable[_Progress]) -> None:
    """Equal sizes hide a mix-up of two axes."""
    cases: list[Case] = []
    for each in running:
        if inputs.may_be_uneven(each.entry):
            try:
                sizes = each.sizes[0]._replace(is_uneven=True)
                cases += _ordinary(trial, each.entry, sizes, Role.EDGE)
            except inputs.NoInputsError:
                continue
    trial.run(cases)


def _edges(trial: Trial, entry: Entry, sizes: inputs.Sizes) -> list[Case]:
    """An approximation is made for ordinary inputs, and may be far off at the edges."""
    if not trial.probe.edges or trial.settings.approximate:
        return []
    cases = edges.edge_cases(entry, sizes, trial.settings.seed, trial.is_heavy)
    if trial.probe.is_region:  # further on, kernels disagree on what becomes of a NaN
        cases += edges.nan_cases(entry, sizes, trial.settings.seed)
    return cases


def _run_resized(trial: Trial, running: Iterable[_Progress]) -> None:
    """A heavy model stops once it has taken two sizes."""
    trial.settings.progress("validating on resized inputs")
    pending = {
        each.entry.key: edges.resized_cases(each.entry, each.sizes[0], trial.settings.seed)
        for each in running
    }
    taken: Counter[str | None] = Counter()
    while cases := [case for sizes in pending.values() if (case := next(sizes, None))]:
        failures = trial.run(cases)
        for case in cases:
            error = failures.get(case)
            taken[case.key] += error is None
            if isinstance(error, RunTimeoutError) or (trial.is_heavy and taken[case.key] == 2):
                del pending[case.key]


def _run_in_turn(trial: Trial, running: Sequence[_Progress]) -> None:
    """State may pass from one signature to another."""
    cases = [replace(each.ran[turn], label="calls in turn") for turn in (0, -1) for each in running]
    errors = trial.run(cases).values()
    trial.gaps += [f"the signatures do not run in turn: {error}" for error in errors][:1]
