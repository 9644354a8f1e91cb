"""Values and nodes. Only `Graph` changes the edges between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from operator import index
from typing import TYPE_CHECKING, Any

from circlepass.errors import UsageError, did_you_mean
from circlepass.ir.arithmetic import Arithmetic
from circlepass.ir.options import Options, frozen_options
from circlepass.ir.types import (
    ITEM_SIZES,
    MAX_DIMENSION,
    UNKNOWN,
    Array,
    Buffer,
    Quantization,
    TensorType,
)

if TYPE_CHECKING:
    from circlepass.ir.graph import Graph

RETURN = "RETURN"  # the operator of the node that stands for a graph's outputs


class Value(Arithmetic):
    """A tensor: a graph input, a constant, a variable, or the result of a node."""

    __slots__ = (
        "data", "is_variable", "name", "opaque", "producer", "stated", "stored", "type", "uses",
    )  # fmt: skip

    def __init__(
        self, type: TensorType, name: str | None = None, data: Buffer | None = None
    ) -> None:
        self.type = type
        self.name = name
        self.data = data
        self.producer: Node | None = None
        self.uses: dict[tuple[Node, int], None] = {}  # an ordered set of (user, input position)
        self.is_variable = False  # keeps its content between calls; operators write to it
        self.opaque = False  # a constant whose content is compressed or in another file
        self.stated: tuple[int, ...] | None = None  # the file's shape, while `type` is more open
        self.stored: Any = None  # the codec's record of what the file held

    @staticmethod
    def constant(array: Array, name: str | None = None, quant: Quantization | None = None) -> Value:
        import numpy as np

        array = np.asarray(array)
        tensor_type = TensorType(_dtype_name(array.dtype), array.shape, quant)
        return Value(tensor_type, name, Buffer(array.tobytes()))

    @staticmethod
    def input(
        name: str, dtype: str, shape: Iterable[int], quant: Quantization | None = None
    ) -> Value:
        """For a model that is built from terms. -1 or None is an open dimension."""
        dtype = str(getattr(dtype, "__name__", dtype)).upper()
        if dtype not in (known := [*ITEM_SIZES, "STRING"]):
            raise UsageError(f"no type is named '{dtype}'{did_you_mean(dtype, known)}")
        if not is_name(name):
            raise UsageError(f"an input needs a name, not {name!r}")
        dims = _checked_shape(shape)
        return Value(TensorType(dtype, dims, quant and _checked_quant(quant, dims)), name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.opaque

    @property
    def array(self) -> Array | None:
        """A read-only view of a dense constant's stored numbers; None for anything else."""
        if self.data is None or self.opaque or self.type.sparsity or self.is_variable:
            return None
        dtype, shape = self.type.dtype, self.type.shape
        if dtype not in ITEM_SIZES or not self.type.is_static:
            return None
        import numpy as np

        return np.ndarray(shape, dtype.lower(), self.data.view)

    @property
    def scale_tensors(self) -> dict[str, Value]:
        """The scales and zero points of blockwise schemes, which whatever reads this one reads."""
        details = self.type.quant and self.type.quant.details
        return {key: v for key, v in details[1] if isinstance(v, Value)} if details else {}

    @property
    def users(self) -> list[Node]:
        """The nodes that read this value. Being a graph output counts, as a RETURN node."""
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def is_output(self) -> bool:
        return any(node.op == RETURN for node, _ in self.uses)

    def made_by(self, *operators: str) -> Node | None:
        """The producer, if it is one of `operators`."""
        node = self.producer
        return node if node is not None and node.op in operators else None

    def clone(self) -> Value:
        """The same tensor with no edges."""
        twin = Value(self.type, self.name, self.data)
        twin.is_variable, twin.opaque, twin.stored = self.is_variable, self.opaque, self.stored
        twin.stated = self.stated
        return twin

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"


def is_name(name: object) -> bool:
    """Whether a user's name for a tensor or a signature can be written to a file."""
    return isinstance(name, str) and name.isprintable() and name != ""


def _checked_shape(shape: Any) -> tuple[int, ...]:
    """Keras writes None for an open dimension."""
    with suppress(TypeError):
        dims = tuple(UNKNOWN if dim is None else index(dim) for dim in shape)
        if all(UNKNOWN <= dim <= MAX_DIMENSION for dim in dims):
            return dims
    raise UsageError(f"a shape is a list of dimensions from -1 to {MAX_DIMENSION}, not {shape!r}")


def _checked_quant(quant: Any, shape: tuple[int, ...]) -> Quantization:
    """With tuples, and with the scales as the file will hold them."""
    import numpy as np

    with suppress(TypeError, ValueError, IndexError):
        given = Quantization(*quant)
        scale = tuple(np.array(given.scale, np.float32).ravel().tolist())
        zero_point = tuple(map(index, np.ravel(given.zero_point)))
        count = 1 if len(scale) == 1 else shape[given.axis]
        if len(scale) == len(zero_point) == count and all(0 < each < np.inf for each in scale):
            return given._replace(scale=scale, zero_point=zero_point)
    raise UsageError(
        "a quantisation is a scale above 0 and a whole zero point, or a tuple of each along "
        f"an axis, not {quant!r}"
    )


@cache
def _dtype_name(dtype: Any) -> str:
    name = str(dtype).upper()
    if name not in ITEM_SIZES:
        raise TypeError(f"a constant cannot be of type {dtype}")
    return name


class Node:
    """One operator. No pass changes its `op` or `options`: a rewrite makes a new node."""

    __slots__ = (
        "_options", "after", "before", "graph", "inputs", "intermediates", "op", "origins",
        "outputs", "pinned", "reference", "stored", "version",
    )  # fmt: skip

    def __init__(
        self,
        op: str,
        inputs: Iterable[Value | None],
        outputs: Iterable[Value],
        options: Mapping[str, Any],
    ) -> None:
        self.op = op
        self.inputs = list(inputs)  # None where an optional input is omitted
        self.outputs = list(outputs)
        self._options = frozen_options(options)
        self.version: int | None = None  # None: the writer works it out
        self.origins: tuple[int, ...] = ()  # the source operators that this one came from
        self.intermediates: Sequence[Value] = ()
        self.pinned = False  # the file says more about it than we know, so no rule may touch it
        self.reference: Graph | None = None  # what a custom operator computes, for validation
        self.stored: Any = None
        self.graph: Graph | None = None  # None once erased
        self.before: Node = self
        self.after: Node = self

    @property
    def options(self) -> Options:
        """Enums by name; subgraphs as Graph objects. Copies of a model share them."""
        return self._options

    def input(self, position: int) -> Value:
        """An input that the operator must have."""
        value = self.inputs[position]
        if value is None:
            raise IndexError(f"{self.op} lacks input {position}")
        return value

    def optional_input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def activation(self) -> str:
        activation: str = self._options.get("fused_activation_function", "NONE")
        return activation

    @property
    def subgraphs(self) -> list[Graph]:
        found: list[Graph] = []
        if not SUBGRAPH_OPTIONS.isdisjoint(self._options):
            for key, held in self.options.items():
                if key in SUBGRAPH_OPTIONS and held is not None:
                    found += held if isinstance(held, tuple) else [held]
        return found

    @property
    def is_unreadable(self) -> bool:
        """Whether it holds data that we cannot read, which may refer to other parts of the file."""
        return self.pinned or self.op == "CUSTOM" or self.op.startswith("#")

    @property
    def title(self) -> str:
        """The operator as users know it: custom operators and composites go by their own name."""
        own_name = self.options.get("custom_code") or self.options.get("name")
        return f"{self.op}({own_name})" if own_name else self.op

    def clone(
        self, inputs: Iterable[Value | None], outputs: Iterable[Value], **graphs: Any
    ) -> Node:
        """The same operator on other tensors, and perhaps other subgraphs, in no graph yet."""
        twin = Node(self.op, inputs, outputs, self._options | graphs if graphs else self._options)
        twin.version, twin.origins = self.version, self.origins
        twin.pinned, twin.stored, twin.reference = self.pinned, self.stored, self.reference
        if self.intermediates:
            twin.intermediates = [value.clone() for value in self.intermediates]
        return twin

    def __str__(self) -> str:
        name = self.outputs[0].name if self.outputs else None
        return f"{self.title} '{name}'" if name else self.title

    def __repr__(self) -> str:
        return f"<{self}>"


# The options that hold a Graph, or a tuple of them.
SUBGRAPH_OPTIONS = frozenset({
    "cond", "body", "then_branch", "else_branch", "init", "decomposition", "subgraph",
    "comparator", "update_computation", "branches", "called_computations",
})  # fmt: skip
