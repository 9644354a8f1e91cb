"""How a resized model is validated, since the original does not run at its size."""

from __future__ import annotations

from dataclasses import dataclass, replace

from circlepass.ir import Graph, Model, Signature, Value
from circlepass.ir.copy import copy_model
from circlepass.passes.legalize.pieces import joined
from circlepass.rewrite import Operand, build_graph
from circlepass.rewrite.build import add_term, copy_of, reshaped
from circlepass.rewrite.inline import inlined
from circlepass.surgery.resize.rows import row_of

MAX_CHECKED_ROWS = 4  # each is a copy of the original


@dataclass
class RowByRow:
    """An adapter: the original runs on each row, and the result returns that row of its batch."""

    entry: int
    old_rows: int
    rows: int
    inputs: frozenset[int]  # the positions of those that have rows
    outputs: frozenset[int]

    def __call__(self, original: Model, result: Model) -> tuple[Model, Model]:
        original, result = copy_model(original), copy_model(result)
        old, new = original.entries[self.entry], result.entries[self.entry]
        inputs = [Value(value.type, value.name) for value in new.inputs]
        names = [
            f"{value.name or f'output {at}'}, row {row}"
            for row in self._checked
            for at, value in enumerate(new.outputs)
        ]
        expected = build_graph(inputs, self._each_alone(old, inputs, new), old.name)
        rows = [self._row(new.outputs, row, self.rows) for row in self._checked]
        new.set_outputs([add_term(new, each) for row in rows for each in row])
        return self._with(original, old, expected, names), self._with(result, new, new, names)

    @property
    def _checked(self) -> list[int]:
        rows = self.rows
        return list(range(rows)) if rows <= MAX_CHECKED_ROWS else [0, 1, rows // 2, rows - 1]

    def _each_alone(self, old: Graph, inputs: list[Value], new: Graph) -> list[Operand]:
        """An original with a larger batch gets the row in each of its places."""
        results = []
        for row in self._checked:
            fed: list[Operand] = list(inputs)
            for at in self.inputs:
                one = row_of(inputs[at], (1, *inputs[at].shape[1:]), row)
                fed[at] = joined([one] * self.old_rows, 0)
            outputs = inlined(old, fed, is_pure=False)
            shaped = [
                reshaped(each, (self.old_rows * value.shape[0] // self.rows, *value.shape[1:]))
                if at in self.outputs
                else each
                for at, (each, value) in enumerate(zip(outputs, new.outputs))
            ]
            results += self._row(shaped, 0, self.old_rows)
        return results

    def _row(self, outputs: list[Operand], row: int, rows: int) -> list[Operand]:
        parts = [
            row_of(each, (each.shape[0] // rows, *each.shape[1:]), row)
            if at in self.outputs
            else each
            for at, each in enumerate(outputs)
        ]
        return [copy_of(part, part.type) for part in parts]

    def _with(self, model: Model, old: Graph, new: Graph, names: list[str]) -> Model:
        places = dict(zip(old.inputs, new.inputs))
        for value, name in zip(new.outputs, names):
            value.name = name
        signatures = [
            Signature(
                each.key, new, [(n, places[v]) for n, v in each.inputs], [*zip(names, new.outputs)]
            )
            if each.graph is old
            else each
            for each in model.signatures
        ]
        entries = [new if graph is old else graph for graph in model.entries]
        return replace(model, entries=entries, signatures=signatures, edits=model.edits + 1)
