"""Runs two models on resized inputs, with no help from the validator's own choice of sizes."""

import numpy as np

from circlepass.analysis.resizing import misfits_at
from circlepass.formats import model_bytes
from circlepass.ir import UNKNOWN
from circlepass.validate.runnable import Runnable
from circlepass.validate.sandbox import RunError

SECONDS = 60


def other_sizes(shape):
    """Each axis larger, doubled and cut to 1; the inner axes larger together, and reversed."""
    shape = [2 if dim == UNKNOWN else dim for dim in shape]
    yield (shape[0], *(dim + 1 for dim in shape[1:-1]), shape[-1])
    if 1 not in shape[1:]:
        yield (shape[0], *shape[:0:-1])
    for axis, dim in enumerate(shape):
        yield from ((*shape[:axis], new, *shape[axis + 1 :]) for new in {1, dim + 1, 2 * dim})


def assert_same_resized(original, result, shapes, must_run=True):
    """For models of one input. Without `must_run`, shapes that the original refuses are skipped."""
    (x,) = original.main.inputs
    for shape in shapes:
        numbers = np.random.default_rng(0).standard_normal(shape) * (1 if x.type.is_float else 30)
        array = numbers.astype(x.type.dtype.lower())
        wanted = None if misfits_at(original.main, [shape]) else _outputs_if_any(original, array)
        assert wanted is not None or not must_run, f"the original refuses {shape}"
        for before, after in zip(wanted, _outputs(result, array), strict=True) if wanted else ():
            assert after.shape == before.shape, shape
            scale = max(1, np.abs(before).max(initial=0))
            allowed = 1e-4 * scale if x.type.is_float else 1
            np.testing.assert_allclose(after, before, rtol=0, atol=allowed, err_msg=str(shape))


def _outputs(model, array):
    """In a child process, since a kernel may crash on a size that it does not check."""
    data = model_bytes(model)
    (found,) = Runnable(data, len(data)).run([(None, {0: array})], False, SECONDS, False)
    if isinstance(found, RunError):
        raise found
    return [each.astype(float) for each in found.values()]


def _outputs_if_any(model, array):
    try:
        return _outputs(model, array)
    except RunError:
        return None
