"""The first rewrite of each pass, as two small graphs for a report to draw."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from circlepass.ir import Node, Value
from circlepass.rewrite import Context
from circlepass.rewrite.commit import Rewrite

MAX_OPERATORS = 10


class Box(NamedTuple):
    label: str  # an operator, "input" or "constant"
    type: str  # of its result
    reads: list[int]  # positions of other boxes


class Sketch(NamedTuple):
    boxes: list[Box]  # the operators nearest the result; constant operands are left out
    operators: int  # in all


class Example(NamedTuple):
    before: Sketch
    after: Sketch


def collect_examples(ctx: Context, examples: dict[str, Example]) -> None:
    proposed: dict[str, Example] = {}

    def guard(rewrite: Rewrite) -> None:  # only a guard sees both sides
        if rewrite.pass_name not in examples:
            proposed[rewrite.pass_name] = Example(
                _sketch(rewrite.old, rewrite.removed), _sketch(rewrite.new, rewrite.added)
            )

    def observe(rewrite: Rewrite) -> None:
        examples.setdefault(rewrite.pass_name, proposed[rewrite.pass_name])

    ctx.guards.append(guard)
    ctx.observers.append(observe)


def _sketch(results: list[Value], nodes: list[Node]) -> Sketch:
    own = set(nodes)
    boxes: list[Box] = []
    positions: dict[Node | Value, int] = {}
    pending: deque[tuple[Value, Box | None]] = deque((v, None) for v in results[:MAX_OPERATORS])
    room = MAX_OPERATORS
    while pending:
        value, reader = pending.popleft()
        node = value.producer if value.producer in own else None
        if (node or value) not in positions:
            if reader is not None and (value.is_constant or room <= 0):
                continue
            positions[node or value] = len(boxes)
            boxes.append(Box(_label(node, value), str(value.type), []))
            if node is not None:
                room -= 1
                pending += ((operand, boxes[-1]) for operand in node.operands[:MAX_OPERATORS])
        if reader is not None and positions[node or value] not in reader.reads:
            reader.reads.append(positions[node or value])
    return Sketch(boxes, len(nodes))


def _label(node: Node | None, value: Value) -> str:
    if node is None:
        return "constant" if value.is_constant else "input"
    title = node.options.get("name") if node.op == "STABLEHLO_COMPOSITE" else None
    return (title or node.title) + ("" if node.activation == "NONE" else f" + {node.activation}")
