"""Everything that a user can ask of one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from circlepass.rewrite import Pass
from circlepass.validate.compare import CompareSettings


@dataclass(frozen=True)
class Settings:
    passes: Sequence[str | Pass] | None = None  # None: the default pipeline
    skip: Sequence[str] = ()
    plugins: Sequence[Pass] = ()
    # If given, these run in turn, each as a set until nothing changes; `passes` only names them.
    stages: Sequence[Sequence[Pass]] = ()
    format: str | None = None  # of the result; None keeps the input's
    target: str | None = None
    max_runtime: str | None = None
    # By input name; the key None stands for the only input.
    input_shapes: Mapping[str | None, Sequence[int]] = field(default_factory=dict)
    batch: int | None = None
    fixed_sizes: bool = False  # no input is resized, as if each stated size were pinned
    explains: bool = True  # near misses are read, so those that pinning would gain are looked for
    validate: bool = True
    validate_each: bool = False
    strict: bool = False
    comparison: CompareSettings = field(default_factory=CompareSettings)
    progress: Callable[[str], None] = lambda _: None
