"""Keeps the default pipeline from spending the RAM of a model that TFLite Micro runs.

What a rewrite costs shows only in the whole graph. So the result is weighed, and one that is too
large is made again: with lean forms, and then without the passes that cost most.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from circlepass.formats.metadata import OFFLINE_PLAN
from circlepass.formats.writer import number_by_use
from circlepass.ir import Model
from circlepass.memory.arena import estimated_arena
from circlepass.memory.plan import with_plan
from circlepass.pipeline.default import PHASES, is_default
from circlepass.pipeline.footprint import is_target, runs_on_micro
from circlepass.pipeline.registry import DEFAULT
from circlepass.pipeline.settings import Settings
from circlepass.rewrite import Context
from circlepass.validate.traits import weight_bytes

MAX_GROWTH = 0.04  # 5% is promised; the rest is for the estimate's error
SLACK_BYTES = 384  # a few operators' records, which are more than that share of a tiny model
MAX_FLASH_BYTES = 32 << 20  # a larger model is for no microcontroller


class Lean:
    """`rewrite` is a run on the original, without validation."""

    def __init__(
        self, original: Model, settings: Settings, rewrite: Callable[[Settings], Context]
    ) -> None:
        self.settings, self.rewrite = settings, rewrite
        self.has_plan = original.find_metadata(OFFLINE_PLAN) is not None
        self.before = 0  # the original's arena, if it is to be kept
        if _is_protected(original, settings):
            is_pinned = settings.input_shapes or settings.batch
            resizing = only_resizing(original, settings, lean=True)
            start = rewrite(resizing).model if is_pinned else original
            self.before = self._arena(start) if runs_on_micro(start) else 0

    def is_exceeded_by(self, result: Model) -> bool:
        return bool(self.before) and result.edited and self._arena(result) > self._limit

    def leaner_settings(self) -> Settings | None:
        """None if the growth is not the default pipeline's doing."""
        settings = replace(self.settings, lean=True, explains=False)
        ctx = self.rewrite(settings)
        while self.is_exceeded_by(ctx.model):
            names = [name for name in +ctx.applied if is_default(name)]
            trials = [replace(settings, skip=[*settings.skip, *_with_kin(name)]) for name in names]
            trials = [each for each in trials if set(each.skip) != set(settings.skip)]
            if not trials:
                return None
            results = ((each, self.rewrite(each)) for each in trials)
            settings, ctx = min(results, key=lambda pair: self._arena(pair[1].model))
        return replace(settings, explains=self.settings.explains)

    def note(self, leaner: Settings) -> str:
        skipped = ", ".join(name for name in leaner.skip if name not in self.settings.skip)
        how = f"without {skipped}" if skipped else "in lean forms"
        way = "" if self.settings.target else "; --target tflite picks the fastest"
        return f"rewritten {how}, so that TFLite Micro's arena does not grow{way}"

    @property
    def _limit(self) -> float:
        return self.before * (1 + MAX_GROWTH) + SLACK_BYTES

    def _arena(self, model: Model) -> int:
        return estimated_arena(with_plan(model) if self.has_plan and model.edited else model)


def only_resizing(model: Model, settings: Settings, lean: bool) -> Settings:
    """Resizing makes composites of loops, which must become loops again. The exporter's stay."""
    has_own = any(node.op == "STABLEHLO_COMPOSITE" for node in model.nodes())
    passes = [] if has_own else ["inline_composites"]
    return Settings(
        passes=passes, batch=settings.batch, input_shapes=settings.input_shapes, lean=lean
    )


def _is_protected(original: Model, settings: Settings) -> bool:
    """Passes that the user names are not held back."""
    is_usual = list(settings.passes or ()) == [DEFAULT] or settings.passes is None
    return (
        is_usual
        and not (settings.stages or settings.quantize)
        and (settings.target is None or is_target(settings.target, "micro"))
        and (original.format, settings.format or "tflite") == ("tflite", "tflite")
        and weight_bytes(original) <= MAX_FLASH_BYTES
    )


def _with_kin(name: str) -> list[str]:
    """What one recurrent pass leaves, the next would take."""
    if name == "inline_composites":  # no composite may stay
        return []
    return PHASES["recurrent"] if name in PHASES["recurrent"] else [name]


def renumber(model: Model) -> None:
    """The runtime places tensors of one size in the order of their numbers. If that is not the
    order of their use, it leaves gaps."""
    for graph in model.graphs():
        number_by_use(graph)
