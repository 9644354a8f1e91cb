"""Circle's own operators replaced by TFLite's."""

from __future__ import annotations

from circlepass.ir import Graph
from circlepass.rewrite import Context, graph_pass
from circlepass.rewrite.circle_ops import decompose_all, raise_versions


@graph_pass()
def decompose_circle_ops(graph: Graph, ctx: Context) -> None:
    """Replace Circle's INSTANCE_NORM, RMS_NORM, ROPE and GRU with operators that TFLite has.

    The result is what ONE's kernels compute: ROPE uses only the first row of its tables, and GRU
    returns only its last state. Shuffled float weights are put back in order. On the way from
    .circle to .tflite, an operator version that TFLite cannot load is raised too.
    """
    decompose_all(graph, ctx)
    if (ctx.model.format, ctx.format) == ("circle", "tflite"):
        raise_versions(graph, ctx)
