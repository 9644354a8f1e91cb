"""The rule engine. A rule maps a matched expression to a new one; only the engine edits graphs."""

from circlepass.rewrite.build import build_graph, composite
from circlepass.rewrite.commit import Replacement, Rewrite
from circlepass.rewrite.context import Context
from circlepass.rewrite.decline import Declined, known, require
from circlepass.rewrite.operators import op
from circlepass.rewrite.passes import Pass, graph_pass, model_pass, narrow, rule
from circlepass.rewrite.terms import Operand, Term, const, optional

__all__ = [
    "Context",
    "Declined",
    "Operand",
    "Pass",
    "Replacement",
    "Rewrite",
    "Term",
    "build_graph",
    "composite",
    "const",
    "graph_pass",
    "known",
    "model_pass",
    "narrow",
    "op",
    "optional",
    "require",
    "rule",
]
