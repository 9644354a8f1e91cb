"""Models of one operator each, in its usual and its odd forms. A seed picks sizes and weights."""

from __future__ import annotations

import re
from collections.abc import Iterator

from circlepass.formats import model_bytes, read_model
from circlepass.ir import Model, Value
from circlepass.rewrite import build_graph
from circlepass.rewrite.terms import Apply
from scripts.operator_models import arithmetic, layers, movement
from scripts.operator_models.kit import DTYPES, Kit


def operator_models(seed: int = 0, only: str = "") -> Iterator[tuple[str, Model]]:
    """Those with `only` in their name, such as "ADD int8, rank 5". LiteRT does not run all."""
    for family in (*arithmetic.FAMILIES, *movement.FAMILIES, *layers.FAMILIES):
        for dtype in DTYPES:
            for label, term in family(Kit(dtype, seed, family.__name__)):
                if re.search(only, name := f"{term.op} {dtype.lower()}, {label}"):
                    yield name, _model(term)


def _model(term: Apply) -> Model:
    inputs = dict.fromkeys(v for v in term.operands if isinstance(v, Value) and not v.is_constant)
    graph = build_graph(list(inputs), term.results(), "main")
    for position, value in enumerate(graph.outputs):
        value.name = f"out{position}"
    return read_model(model_bytes(Model([graph], "tflite")))
