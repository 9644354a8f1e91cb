"""One gate's weights and biases, as parts of the matrices that the file holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlepass.analysis.linear import Matrix
from circlepass.ir import Array, Value
from circlepass.ops.quantization import scales_at
from circlepass.passes.fuse.precision import scaled_weights
from circlepass.passes.recurrent.layer import Weights
from circlepass.rewrite import require


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows and columns of a matrix, each row times a factor."""

    matrix: Matrix
    rows: Array
    factor: Array
    columns: tuple[int, int]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Block)
            and (self.matrix, self.columns) == (other.matrix, other.columns)
            and np.array_equal(self.rows, other.rows)
            and np.array_equal(self.factor, other.factor)
        )

    @property
    def is_joint(self) -> bool:
        """Whether its product quantises x and the state together."""
        return self.matrix.hybrid and self.columns != (0, self.matrix.shape[1])

    def weights(self) -> Weights:
        array, quant = self.matrix.array[self.rows, slice(*self.columns)], self.matrix.quant
        if (self.factor != 1).any():
            scaled = array * self.factor[..., None].astype(np.float64)
            scaled_weights(array, self.factor[..., None])  # declines what float32 cannot hold
            array = scaled.astype(array.dtype)
            is_exact = (array == scaled).all() and not (quant and any(quant.zero_point))
            require(is_exact or array.dtype == np.float32, "it scales weights that are compressed")
        stored = Value.constant(array, quant=scales_at(quant, self.rows))
        return Weights(stored, self.matrix.hybrid, self.matrix.asymmetric)


def joint_kernel(blocks: Sequence[Block], w: Weights, u: Weights) -> Weights | None:
    """[W U], if the blocks that they were made from need one product. See `Direction.kernel`."""
    if not any(block.is_joint for block in blocks):
        return None
    require(all(block.is_joint for block in blocks), "only some gates join x and the state")
    return replace(
        u, stored=Value.constant(np.hstack([w.array, u.array]), quant=u.stored.type.quant)
    )


@dataclass(frozen=True, eq=False)
class Gate:
    input: Block | None
    state: Block | None
    bias: Array
    state_bias: Array  # zeros, unless a reset gate multiplies it

    def equals(self, other: Gate | None) -> bool:
        return (
            other is not None
            and (self.input, self.state) == (other.input, other.state)
            and np.array_equal(self.bias, other.bias)
            and np.array_equal(self.state_bias, other.state_bias)
        )
