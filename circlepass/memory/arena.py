"""Estimates the arena of TFLite Micro, by doing what its allocator does."""

from __future__ import annotations

from circlepass.formats.writer import tensors_in_order
from circlepass.ir import Model, Value
from circlepass.memory.kernels import TENSOR_BYTES, persistent_bytes
from circlepass.memory.lifetimes import Span, Timeline, aligned, byte_size, planned_size
from circlepass.memory.placement import Arena
from circlepass.memory.plan import stored_plan

# As the `tflite-micro` wheel has them.
INTERPRETER_BYTES = 488
GRAPH_BYTES = 24
INTERFACE_BYTES = 72  # for each input and output; 32 more if it is quantised
VARIABLE_BYTES = 48
# While it plans, the allocator keeps these where the tensors will be.
PLANNING_BYTES_PER_TENSOR = 32
PLANNING_BYTES_PER_BUFFER = 40
PLANNING_BYTES = 224


def estimated_arena(model: Model) -> int:
    """The least size with which the model loads."""
    timeline, values, plan = Timeline.of(model), tensors_in_order(model), stored_plan(model) or {}
    arena, online = Arena(), []
    for value in values:
        if size := planned_size(value):
            # Tensors that the main graph never reaches count as live together, before it starts.
            span = timeline.spans.get(value) or Span(size, -1, -1)
            if value in plan:
                arena.put([span], plan[value])
            else:
                online.append(span)
    arena.add_as_the_runtime_does(online + timeline.scratch)
    buffers = len(online) + len(timeline.scratch) + len(plan)
    planning = PLANNING_BYTES + PLANNING_BYTES_PER_BUFFER * buffers
    planning += PLANNING_BYTES_PER_TENSOR * (len(values) + len(timeline.scratch))
    return aligned(records(model, values) + max(arena.size, planning - _interface_bytes(model)))


def records(model: Model, values: list[Value]) -> int:
    """The part of the arena that no plan can share: what the interpreter keeps, and state."""
    size = INTERPRETER_BYTES + GRAPH_BYTES * len(model.graphs()) + _interface_bytes(model)
    size += TENSOR_BYTES * len(values) + sum(map(persistent_bytes, model.nodes()))
    size += sum(aligned(byte_size(value)) for value in values if value.is_variable)
    state = {
        handle.options.get("shared_name"): byte_size(node.operands[-1])
        for node in model.nodes()
        if node.op == "ASSIGN_VARIABLE"
        and node.operands
        and (handle := node.operands[0].made_by("VAR_HANDLE"))
    }
    return size + sum(VARIABLE_BYTES + aligned(each) for each in state.values())


def _interface_bytes(model: Model) -> int:
    ends = (*model.main.inputs, *model.main.outputs)
    return sum(INTERFACE_BYTES + 32 * value.type.is_quantized for value in ends)
