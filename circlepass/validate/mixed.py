"""Runs a model with TensorFlow operators: those by their definitions, and the rest in LiteRT.

Only the sandbox's child calls this.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from circlepass.formats import model_bytes, read_model
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copy import Copier
from circlepass.ir.walk import with_callees
from circlepass.ops.tensorflow.definitions import is_defined, results_of
from circlepass.validate.litert import open_interpreter, run_main
from circlepass.validate.runner import Call, Outputs

Table = dict[Value, Any]


def run(
    source: str | bytes,
    calls: Sequence[Call],
    delegated: bool,
    reset_state: bool = False,
    unshared: bool = False,
    dry: bool = False,
) -> Iterator[Outputs | Exception]:
    """As `litert.run`."""
    model, executor = read_model(source), _Executor(delegated, unshared)
    for key, inputs in calls:
        executor = _Executor(delegated, unshared) if reset_state else executor
        try:
            yield {} if dry else executor.call(model, key, inputs)
        except Exception as error:
            yield error.with_traceback(None)


def _is_ours(node: Node) -> bool:
    has_list = any(value.type.dtype == "VARIANT" for value in node.operands)
    return has_list or any(map(is_defined, with_callees([node])))


def _read(table: Table, values: Sequence[Value]) -> list[Any]:
    return [table.get(value, value.array) for value in values]


def _shapes(state: Sequence[Any]) -> list[object]:
    return [getattr(each, "shape", None) for each in state]


class _Builtins:
    """A run of operators that LiteRT has, as a model of its own."""

    def __init__(self, nodes: list[Node], delegated: bool, unshared: bool) -> None:
        inside = set(nodes)
        read = (v for node in nodes for v in node.operands if v.producer not in inside)
        self.inputs = [v for v in dict.fromkeys(read) if not (v.is_constant or v.is_variable)]
        self.outputs = [v for node in nodes for v in node.outputs if not inside >= set(v.users)]
        copier = Copier()
        graph = Graph(map(copier.value, self.inputs), "main")
        for node in nodes:
            graph.add(copier.node(node))
        graph.set_outputs(map(copier.value, self.outputs or nodes[-1].outputs))
        data = model_bytes(Model([graph]), "tflite")
        self.interpreter = open_interpreter(
            data, delegated, experimental_preserve_all_tensors=unshared
        )

    def run(self, table: Table) -> None:
        results = run_main(self.interpreter, dict(enumerate(_read(table, self.inputs))))
        table.update(zip(self.outputs, results.values()))


class _Executor:
    def __init__(self, delegated: bool, unshared: bool) -> None:
        self._how, self._is_resized = (delegated, unshared), False
        self._steps: dict[Graph, list[Node | _Builtins]] = {}

    def call(self, model: Model, key: str | None, inputs: Outputs) -> Outputs:
        signature = next((each for each in model.signatures if key and each.key == key), None)
        graph = signature.graph if signature else model.main
        given = signature.inputs if signature else enumerate(graph.inputs)
        wanted = signature.outputs if signature else enumerate(graph.outputs)
        table = {value: inputs[slot] for slot, value in given}
        self._is_resized = not all(
            value.type.admits_shape(value.type.with_shape(array.shape))
            for value, array in table.items()
        )
        self._fill(graph, table)
        return {slot: _read(table, [value])[0] for slot, value in wanted}

    def _run(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        table = dict(zip(graph.inputs, operands, strict=True))
        self._fill(graph, table)
        return _read(table, graph.outputs)

    def _fill(self, graph: Graph, table: Table) -> None:
        if graph not in self._steps:
            self._steps[graph] = [
                step
                for is_ours, nodes in groupby(graph.nodes, _is_ours)
                for step in (nodes if is_ours else [_Builtins([*nodes], *self._how)])
            ]
        for step in self._steps[graph]:
            if isinstance(step, Node):
                table.update(zip(step.outputs, self._results(step, _read(table, step.operands))))
            else:
                step.run(table)

    def _loop(self, cond: Graph, body: Graph, state: list[Any]) -> list[Any]:
        while self._run(cond, state)[0].item():
            before, state = _shapes(state), self._run(body, state)
            # FULLY_CONNECTED takes twice the features for two rows, and the state follows them.
            if self._is_resized and _shapes(state) != before:
                raise RuntimeError("the state of a loop changes its shape")
        return state

    def _results(self, node: Node, operands: list[Any]) -> list[Any]:
        options = node.options
        if node.op == "WHILE":
            return self._loop(options["cond"], options["body"], operands)
        if node.op == "IF":
            branch = "then_branch" if operands[0].item() else "else_branch"
            return self._run(options[branch], operands[1:])
        if node.op == "STABLEHLO_COMPOSITE":
            return self._run(options["decomposition"], operands)
        if not is_defined(node):
            raise RuntimeError(f"{node.title} has no definition")
        return results_of(node, operands)
