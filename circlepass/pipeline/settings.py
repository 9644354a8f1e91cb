"""Everything that a user can ask of one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from circlepass.ir import Array
from circlepass.rewrite import Pass
from circlepass.targets.target import Target
from circlepass.validate.compare import CompareSettings

MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class Settings:
    passes: Sequence[str | Pass] | None = None  # None: the default pipeline
    skip: Sequence[str] = ()
    plugins: Sequence[Pass] = ()
    # If given, these run in turn, each as a set until nothing changes; `passes` only names them.
    stages: Sequence[Sequence[Pass]] = ()
    format: str | None = None  # of the result; None keeps the input's
    target: str | Target | None = None
    max_runtime: str | None = None
    max_ram: int | None = None
    lean: bool = False  # forms that save a microcontroller's RAM, whatever the target prefers
    # By input name; the key None stands for the only input.
    input_shapes: Mapping[str | None, Sequence[int]] = field(default_factory=dict)
    batch: int | None = None
    fixed_sizes: bool = False  # no input is resized, as if each stated size were pinned
    explains: bool = True  # near misses are read, so those that pinning would gain are looked for
    quantize: str | None = None
    # From the validated result and these settings to another, as `device.Candidate`s.
    last_stage: Callable[[Any, Settings], Any] | None = None
    labels: Array | None = None  # the class of each sample
    validate: bool = True
    validate_each: bool = False
    strict: bool = False
    comparison: CompareSettings = field(default_factory=CompareSettings)
    progress: Callable[[str], None] = lambda _: None

    @property
    def target_name(self) -> str | None:
        return self.target.title if isinstance(self.target, Target) else self.target

    def options(self) -> dict[str, Any]:
        """For the report, by the keywords of `optimize`."""
        how, names = (
            self.comparison,
            ("max_runtime", "max_ram", "batch", "quantize", "validate", "validate_each", "strict"),
        )
        return {
            "passes": None if self.passes is None else [getattr(p, "name", p) for p in self.passes],
            "skip": list(self.skip),
            "plugins": [each.name for each in self.plugins],
            "input_shapes": {k or "": list(map(int, v)) for k, v in self.input_shapes.items()},
            **{name: getattr(self, name) for name in names},
            "inputs": [str(file) for file in getattr(how.inputs, "files", ())[:MAX_LISTED_FILES]],
            **{name: getattr(how, name) for name in ("rtol", "atol", "seed", "timeout", "min_snr")},
            "runtime": how.runtime.name if how.runtime else "litert",
        }
