"""The names of inner tensors, which can be a large part of a small file."""

from __future__ import annotations

from itertools import count

from circlepass.ir import Model
from circlepass.rewrite import Context, model_pass


@model_pass()
def shorten_names(model: Model, ctx: Context) -> None:
    """Rename inner tensors to t0, t1 and so on. Inputs, outputs and variables keep their names."""
    public = {v for graph in model.entries for v in (*graph.inputs, *graph.outputs, *graph.exposed)}
    values = [(graph, value) for graph in model.graphs() for value in graph.values()]
    kept = {value for _, value in values if value in public or value.is_variable}
    taken = {value.name for value in kept}
    names = (name for number in count() if (name := f"t{number}") not in taken)
    for graph, value in values:
        if value not in kept:
            ctx.edit.rename(graph, value, next(names))
        elif value.is_variable and value not in public:
            for user in value.users:
                ctx.decline(user, "a program may look up its state by name")
