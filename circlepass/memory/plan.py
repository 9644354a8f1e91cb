"""Offline plans: an address in the arena for each tensor, stored in the model's metadata."""

from __future__ import annotations

import struct

from circlepass.errors import InternalError
from circlepass.formats import read_model
from circlepass.formats.metadata import OFFLINE_PLAN
from circlepass.formats.writer import bytes_with_metadata, tensors_in_order
from circlepass.ir import Model, Node, Value
from circlepass.memory.lifetimes import ALIGNMENT, Timeline, byte_size
from circlepass.memory.placement import placed
from circlepass.memory.sharing import Sharing, copies, may_overwrite

Plan = dict[Value, int]

VERSION = 1
ONLINE = -1  # the runtime places this tensor
_HEADER_WORDS = 3  # the version, a subgraph that nothing reads, and the number of tensors


def make_plan(model: Model) -> Plan:
    timeline = Timeline.of(model)
    sharing = Sharing(timeline)
    blocks = sharing.blocks()
    # The runtime places scratch buffers itself, and finds the gaps that are left for them.
    spans = [*map(sharing.occupied, blocks), *([span] for span in timeline.scratch)]
    addresses = placed(spans, max(sharing.live_bytes()))
    return {v: at + offset for block, at in zip(blocks, addresses) for v, offset in block.items()}


def with_plan(model: Model) -> Model:
    """The model as read from a file that holds a new plan, which is verified as it stands there."""
    plan = make_plan(model)
    words = [plan.get(value, ONLINE) for value in tensors_in_order(model)]
    data = struct.pack(f"<{_HEADER_WORDS + len(words)}i", VERSION, 0, len(words), *words)
    result = read_model(bytes_with_metadata(model, OFFLINE_PLAN, data))
    result.label, result.source = model.label, model.source
    if fault := fault_of(result):
        raise InternalError(f"the memory plan is wrong: {fault}")
    return result


def stored_plan(model: Model) -> Plan | None:
    """None if there is none, or one for another number of tensors, which the runtime refuses."""
    data = model.find_metadata(OFFLINE_PLAN)
    if data is None or model.edited:
        return None
    words, values = struct.unpack_from(f"<{len(data) // 4}i", data.view), tensors_in_order(model)
    if len(words) < _HEADER_WORDS + len(values) or words[_HEADER_WORDS - 1] != len(values):
        return None
    return {value: at for value, at in zip(values, words[_HEADER_WORDS:]) if at != ONLINE}


def fault_of(model: Model) -> str:
    """Where the stored plan lets a write change a tensor that is still needed. Else nothing.

    It replays the writes, and knows nothing of how the plan was made.
    """
    plan, timeline = stored_plan(model), Timeline.of(model)
    if plan is None:
        return "it is for another number of tensors"
    live: list[Value] = []
    for value, span in timeline.spans.items():  # in the order in which they are written
        if value not in plan:
            continue
        if plan[value] < 0 or plan[value] % ALIGNMENT:
            return f"{value!r} is not aligned"
        node = timeline.steps[span.first]
        live = [each for each in live if timeline.spans[each].last >= span.first]
        for start, end in _changed(value, node, plan):
            for other in live:
                if plan[other] < end and start < plan[other] + byte_size(other):
                    is_last = timeline.spans[other].last == span.first
                    is_done = is_last and other not in timeline.returned
                    is_same = plan[other] == plan[value]
                    if not (node and is_done and is_same and may_overwrite(node, other)):
                        return f"{value!r} overwrites {other!r}"
        live.append(value)
    return ""


def _changed(result: Value, node: Node | None, plan: Plan) -> list[tuple[int, int]]:
    """The bytes of a result, without those that its operator copies onto themselves."""
    start, end = plan[result], plan[result] + byte_size(result)
    ranges = []
    for source, distance in copies(node) if node else ():
        if plan.get(source) == plan[result] + distance:
            ranges.append((start, plan[source]))
            start = plan[source] + byte_size(source)
    return [(low, high) for low, high in [*ranges, (start, end)] if low < high]


def used_bytes(timeline: Timeline, plan: Plan) -> list[int]:
    """At each step, with what tensors share counted once."""
    online = [span for value, span in timeline.spans.items() if value not in plan]
    totals = timeline.live_bytes([*online, *timeline.scratch])
    ranges: list[list[tuple[int, int]]] = [[] for _ in totals]
    for value, span in timeline.spans.items():
        for now in range(span.first, span.last + 1) if value in plan else ():
            ranges[now].append((plan[value], plan[value] + span.size))
    for now, taken in enumerate(ranges):
        reached = 0
        for start, end in sorted(taken):
            totals[now] += max(0, end - max(start, reached))
            reached = max(reached, end)
    return totals
