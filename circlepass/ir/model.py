"""A whole model: entry graphs, signatures and metadata."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from circlepass.ir.graph import Graph
from circlepass.ir.node import Node, Value
from circlepass.ir.types import Buffer


@dataclass
class Signature:
    key: str | None
    graph: Graph
    inputs: list[tuple[str | None, Value]]
    outputs: list[tuple[str | None, Value]]
    stored: Any = None


class Metadata(NamedTuple):
    name: str | None
    data: Buffer


class SourceFile(NamedTuple):
    """The file that a model was read from, as it was then."""

    folder: str  # absolute
    mode: int
    group: int


@dataclass
class Model:
    # The main graph, then every graph that can be entered without an operator calling it.
    entries: list[Graph]
    format: str = "tflite"
    signatures: list[Signature] = field(default_factory=list)
    metadata: list[Metadata] = field(default_factory=list)
    label: str = "<model>"  # how messages name it
    least_runtime: tuple[int, ...] = ()  # a release that the file demands, we cannot tell why
    source: SourceFile | None = None  # None for bytes and pipes
    stored: Any = None
    laid_out: Any = field(default=None, init=False)  # the writer's; no copy inherits it
    edits: int = 0  # changes that no graph sees, such as those to signatures or metadata
    is_being_edited: bool = field(default=False, init=False)  # by a user, and so not verified

    @property
    def main(self) -> Graph:
        return self.entries[0]

    def graphs(self) -> list[Graph]:
        """Every reachable graph, callees before their callers."""
        found: dict[Graph, None] = {}

        def visit(graph: Graph) -> None:
            if graph not in found:
                for subgraph in graph.subgraphs:
                    visit(subgraph)
                found[graph] = None

        for entry in self.entries:
            visit(entry)
        return list(found)

    def nodes(self) -> Iterator[Node]:
        for graph in self.graphs():
            yield from graph.nodes

    @property
    def edited(self) -> bool:
        return self.edits > 0 or any(graph.edits for graph in self.graphs())

    def find_metadata(self, name: str) -> Buffer | None:
        return next((entry.data for entry in self.metadata if entry.name == name), None)

    def set_metadata(self, name: str, data: bytes | None) -> None:
        """Replace or add an entry; None drops it."""
        kept = [entry for entry in self.metadata if entry.name != name]
        self.metadata = kept if data is None else [*kept, Metadata(name, Buffer(data))]
        self.edits += 1
