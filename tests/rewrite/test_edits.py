"""Only the engine edits a model, and it records whatever could change a result."""

import ast

import numpy as np
import pytest

from circlepass.errors import InternalError, PluginError
from circlepass.ir import Value
from circlepass.rewrite import Context, Declined, graph_pass, op, rule
from tests.support import ROOT, f32, model_of, rewritten, weights
from tests.validate.subjects import vendor

X = f32("x", 3)
GUARDED = {"data", "edits", "entries", "metadata", "origins", "signatures", "type", "version"}


@graph_pass()
def rewire(graph, ctx):
    graph.set_input(graph.nodes[-1], 0, graph.inputs[0])


@rule(lambda x: op.COS(x))
def rewire_in_a_rule(x, node):
    node.graph.set_input(x.producer, 0, x.producer.input(0))
    return op.ABS(x)


@rule(lambda x: op.COS(x))
def assign_in_a_rule(x):
    x.data = Value.constant(np.zeros(x.shape, np.float32)).data
    raise Declined("nothing more to do")


@pytest.mark.parametrize("wrong", [rewire, rewire_in_a_rule, assign_in_a_rule])
def test_an_edit_that_goes_round_the_engine_is_an_error(wrong):
    with pytest.raises(PluginError, match=f"{wrong.name}: it edits the graph directly"):
        rewritten(wrong, op.COS(op.SIN(X)), validate=False)


def test_no_pass_assigns_what_the_engine_cannot_count():
    found = [
        f"{path.name}:{node.lineno}"
        for folder in ("passes", "compat", "targets")
        for path in (ROOT / "circlepass" / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in GUARDED
        and ast.unparse(node.value) != "self"
    ]
    assert found == []


def test_only_unequal_constants_leave_a_doubt():
    model = model_of(X * weights(3), X + weights(3), X - weights(3, seed=1))
    ctx, graph = Context(model), model.main
    first, equal, other = (node.input(1) for node in graph.nodes)
    ctx.edit.merge(graph, equal, first)
    assert not ctx.edit.doubts
    ctx.edit.merge(graph, other, first)
    assert ctx.edit.doubts == {("", "it changes a constant"): 1}


@pytest.mark.parametrize(("function", "doubts"), [(op.SIN, 0), (vendor, 1)])
def test_reordering_keeps_producers_first_and_doubts_only_effects(function, doubts):
    model = model_of(function(op.ABS(X)), function(X))
    ctx, (magnitude, first, second) = Context(model), model.main.nodes
    ctx.edit.reorder(model.main, [second, first, magnitude])
    assert model.main.nodes == [second, magnitude, first] and ctx.edit.doubts.total() == doubts
    with pytest.raises(InternalError, match="each operator once"):
        ctx.edit.reorder(model.main, [first, second])


def test_a_public_name_and_an_odd_version_leave_a_doubt():
    model = model_of(op.SIN(op.ABS(X)))
    ctx, graph = Context(model), model.main
    ctx.edit.rename(graph, graph.nodes[0].output, "inner")
    ctx.edit.set_version(graph, graph.nodes[0], 1)
    assert not ctx.edit.doubts
    ctx.edit.rename(graph, graph.inputs[0], "other")
    ctx.edit.set_version(graph, graph.nodes[0], 99)
    assert ctx.edit.doubts.total() == 2
