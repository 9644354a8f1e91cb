import subprocess
import sys

import numpy as np
import pytest

from circlepass.ops.elementwise import FUNCTIONS
from tests.support import ROOT

# One entry for an operator that has no other fact anywhere, as if it were written in the file.
ONE_ENTRY = """
import numpy as np
from circlepass.ops.elementwise import FUNCTIONS, Function

FUNCTIONS["STABLEHLO_ABS"] = Function("unary picks", abs, (0, np.inf), corners=(0,))

from circlepass.ops.signs import floor_of
from circlepass.rewrite import op
from circlepass.validate.breakpoints import breakpoints
from tests.support import f32, model_of, op_counts, rewritten

model = model_of(op.STABLEHLO_ABS(f32("x", 2, 3)))
(x,), (y,) = model.main.inputs, model.main.outputs
assert y.type == x.type and floor_of(y) == 0 and breakpoints(model.main)[x] == [0]

folded, _ = rewritten(None, f32("x", 1) + op.STABLEHLO_ABS([-2.0]), validate=False)
assert [node.input(1).array.tolist() for node in folded.main.nodes] == [[2]]

between = op.STABLEHLO_ABS(op.TRANSPOSE(f32("x", 2, 3), [1, 0]))
moved, _ = rewritten(None, op.TRANSPOSE(between, [1, 0]), validate=False)
assert op_counts(moved) == {"STABLEHLO_ABS": 1}
"""


def test_one_entry_gives_an_operator_its_type_kernel_range_and_traits():
    subprocess.run([sys.executable, "-c", ONE_ENTRY], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", [name for name, each in FUNCTIONS.items() if each.inverse])
def test_range_and_inverse_fit_the_kernel(name):
    function, x = FUNCTIONS[name], np.array([0.25, 1.5, 3])
    others = [np.array(2.0)] * ("binary" in function.traits)
    y = function.compute(x, *others)
    assert function.range[0] <= y.min() and y.max() <= function.range[1]
    for candidate in function.inverse(y, 2.0):
        np.testing.assert_allclose(function.compute(candidate, *others), y)
