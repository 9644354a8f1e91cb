"""Finds the cheapest form of a model that fits in a number of bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from circlepass.formats.writer import tensors_in_order
from circlepass.ir import Model
from circlepass.memory.arena import estimated_arena, records
from circlepass.memory.order import best_order, with_operators
from circlepass.memory.plan import with_plan
from circlepass.memory.search import FEWEST_MULTIPLICATIONS, Choice, Search
from circlepass.targets.ethos_u.runner import ACCELERATOR
from circlepass.targets.ethos_u.sram import sram_of
from circlepass.targets.micro.arena import arena_of

ESTIMATE_ERROR = 0.01  # a form that is estimated to miss by less is measured all the same
MAX_COMPILED = 8  # forms with strips that Vela is asked about
FOR_SIZE = ("--optimise", "Size")


@dataclass(frozen=True)
class Form:
    """A model that computes the same bits."""

    model: Model
    size: int = 0
    source: str = ""  # of that figure, as in a Footprint
    steps: tuple[str, ...] = ()  # what was done, in words
    # Each run of layers in strips as a model of its own, before and after.
    parts: list[tuple[Model, Model]] = field(default_factory=list)


class Shrinker:
    """The forms that are tried do not depend on the budget, so one that was reached can be had."""

    def __init__(self, model: Model, budget: int, progress: Callable[[str], None]) -> None:
        self.start, self.budget, self.progress = Form(model), budget, progress

    def for_micro(self) -> Form:
        """The first form that fits, or else the smallest."""
        return self._first_fit(self._micro_forms())

    def for_vela(self) -> Form:
        """Raises RunError if Vela fails."""
        return self._first_fit(self._vela_forms())

    def _first_fit(self, forms: Iterator[Form]) -> Form:
        best = next(forms)
        while best.size > self.budget and (form := next(forms, None)):
            best = min(best, form, key=lambda each: each.size)
        return best

    def _micro_forms(self) -> Iterator[Form]:
        yield measured(self.start)
        yield (best := measured(planned(self.start)))
        base = self._reordered()
        if base is not self.start:
            yield measured(planned(base))
        excess = max(0, estimated_arena(best.model) - best.size)
        fixed = records(base.model, tensors_in_order(base.model)) - excess
        self.progress("choosing strips")
        search, limit = Search(base.model.main), self.budget * (1 + ESTIMATE_ERROR)
        choices = list(search.choices())
        hopeful = {choice: None for choice in choices if fixed + choice.arena <= limit}
        others = sorted((each for each in choices if each not in hopeful), key=lambda c: c.arena)
        least, smallest = best.size, None
        for choice in sorted(hopeful, key=FEWEST_MULTIPLICATIONS) + others:
            if choice in hopeful or fixed + choice.arena < least:
                form = planned(_in_strips(base, search, choice))
                if (size := estimated_arena(form.model) - excess) <= limit:
                    yield measured(form)
                if size < least:
                    least, smallest = size, form
        if smallest:
            yield measured(smallest)

    def _vela_forms(self) -> Iterator[Form]:
        for options in ((), ("--arena-cache-size", str(self.budget)), FOR_SIZE):
            yield self._compiled(self.start, options)
        base = self._reordered()
        search = Search(base.model.main)
        choices = list(search.choices())
        for choice in choices[:: -(len(choices) // MAX_COMPILED + 1)][::-1]:
            yield self._compiled(_in_strips(base, search, choice), FOR_SIZE)

    def _compiled(self, form: Form, options: tuple[str, ...]) -> Form:
        self.progress("compiling with Vela")
        command = " ".join(["compile it with: vela --accelerator-config", ACCELERATOR, *options])
        size = sram_of(form.model, options)
        return replace(form, size=size, source="vela", steps=(*form.steps, command))

    def _reordered(self) -> Form:
        model = self.start.model
        order = best_order(model.main)
        if order == model.main.nodes:
            return self.start
        return Form(with_operators(model, order), steps=("reordered the operators",))


def measured(form: Form) -> Form:
    size, is_measured = arena_of(form.model)
    return replace(form, size=size, source="measured" if is_measured else "estimate")


def planned(form: Form) -> Form:
    return replace(form, model=with_plan(form.model), steps=(*form.steps, "planned memory offline"))


def _in_strips(base: Form, search: Search, choice: Choice) -> Form:
    counts = sorted({run.strips for run in choice.runs})
    strips = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    layers = sum(run.stop - run.start for run in choice.runs)
    step = f"computed {layers:,} operator{'s' * (layers > 1)} in {strips} strips"
    model = with_operators(base.model, search.operators(choice))
    return Form(model, steps=(*base.steps, step), parts=search.parts(choice))
