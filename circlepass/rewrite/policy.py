"""What a rewrite must show beyond being right. A pass that the user named need show nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from circlepass.ir import Node


class Preferences(NamedTuple):
    """What a consumer runs fast, of all that it takes. The defaults suit plain kernels."""

    # Why it runs an operator slowly, or nothing. A guard keeps such forms from being added.
    slow_form: Callable[[Node], str] = lambda _: ""
    # For the rules that must weigh two forms:
    max_joined: int = 10  # parts of a CONCATENATION; TFLite Micro takes no more
    is_vectorised: bool = False  # kernels lose time on a short last axis
    pairs_directions: bool = False  # a BATCH_MATMUL for both directions of a layer is fastest
    saves_memory: bool = False  # each operator costs RAM, so a loop takes one step at a time


class Policy(NamedTuple):
    needs_gain: bool = False  # the model must get leaner or faster
    prefers: Preferences = Preferences()
    keeps_rounding: bool = False  # no step may move that later operators could amplify
    inlines_composites: bool = False  # those that passes make are temporary; the exporter's stay
    is_quiet: bool = False  # its siblings run too, so a pass leaves them their patterns in silence


def unasked(prefers: Preferences) -> Policy:
    """For the default pipeline, whose rewrites nobody asked for."""
    return Policy(True, prefers, keeps_rounding=True, inlines_composites=True, is_quiet=True)
