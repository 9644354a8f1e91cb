"""Small models from terms, and the two assertions that the tests of every pass are made of."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from circlepass.errors import NotValidatedError
from circlepass.formats import model_bytes, read_model
from circlepass.ir import Model, Quantization, TensorType, Value
from circlepass.ir.copy import copy_model
from circlepass.ir.printer import format_model
from circlepass.ops.options import default_options
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from circlepass.rewrite import Pass, build_graph
from circlepass.rewrite.terms import applications
from circlepass.targets import find_target
from circlepass.validate.runnable import Runnable
from circlepass.validate.runtimes import run_on
from circlepass.validate.trial import CompareSettings
from scripts.make_pass_reference import record

ROOT = Path(__file__).resolve().parent.parent
ONERT = find_target("onert").runtime
needs_micro = pytest.mark.skipif(
    not find_target("micro").runtime.is_installed, reason="it needs tflite-micro"
)
MODELS = ROOT / "tests" / "models"
# What the running test has shown, as ("fires" or "declines", pass name). See conftest.py.
shown = []


def tensor(dtype, name, *shape, scale=None, zero_point=0):
    """A graph input. -1 is an open dimension."""
    quant = None if scale is None else quantization(scale, zero_point)
    return Value(TensorType(dtype, shape, quant), name)


def f32(name, *shape):
    return tensor("FLOAT32", name, *shape)


def i32(name, *shape):
    return tensor("INT32", name, *shape)


def i8(name, *shape, scale=0.05, zero_point=0):
    return tensor("INT8", name, *shape, scale=scale, zero_point=zero_point)


def quantization(scale, zero_point=0, axis=0):
    scales = tuple(np.atleast_1d(np.float32(scale)).tolist())
    return Quantization(scales, (zero_point,) * len(scales), axis)


def scaled(term, scale, zero_point=0):
    """The term, with a quantised result."""
    return term.typed(term.type._replace(quant=quantization(scale, zero_point)))


def weights(*shape, seed=0):
    """Distinct numbers of both signs. Another shape or seed gives other numbers."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model_of(*outputs, format="tflite"):
    """A model of these outputs, saved and read again. Its inputs are in order of name."""
    leaves = [
        *outputs,
        *(x for term in applications(outputs, lambda _: False) for x in term.operands),
    ]
    free = {v for v in leaves if isinstance(v, Value) and not v.is_constant and not v.is_variable}
    graph = build_graph(sorted(free, key=lambda value: value.name), outputs, "main")
    for position, value in enumerate(graph.outputs):
        value.name = value.name or f"out{position}"
    return reloaded(Model([graph], format))


def as_model(subject):
    """From a model, a path, bytes, a term, or a list of terms."""
    if isinstance(subject, Model):
        return subject
    if isinstance(subject, str | Path | bytes):
        return read_model(subject)
    return model_of(*subject) if isinstance(subject, list | tuple) else model_of(subject)


def outputs_of(model, *arrays, **named):
    """Of a public model in LiteRT: a list for inputs by position, a dict for those by name."""
    data = model.to_bytes("tflite")
    call = (next(iter(model.signatures)), named) if named else (None, dict(enumerate(arrays)))
    (found,) = Runnable(data, len(data)).run([call], False, 60, False)
    if isinstance(found, Exception):
        raise found
    return found if named else list(found.values())


def reloaded(model):
    return read_model(model_bytes(model))


def text(model):
    return format_model(model, default_options)


def op_counts(model):
    return Counter(node.op for node in model.nodes())


def interface(model):
    tensors = [
        [(v.name, v.type.dtype) for v in side] for side in (model.main.inputs, model.main.outputs)
    ]
    return tensors, [(s.key, [name for name, _ in s.inputs + s.outputs]) for s in model.signatures]


def rewritten(passes, subject, resizable=False, **settings):
    """Run a Pass, a name with options, a list of those, or for None the default pipeline.

    The sizes that the model states are pinned, unless it is `resizable` as users' models are.
    """
    passes = [passes] if isinstance(passes, str | Pass) else passes
    settings.setdefault("fixed_sizes", not resizable)
    original = as_model(subject)
    result, report = run(original, Settings(passes=passes, **settings))
    shown.extend(("fires", name) for name in report.applied if name in report.requested)
    if len(report.requested) == 1 and report.requested[0] in report.applied:
        record(report.requested[0], original, result)
    return result, report


def assert_rewrites(passes, subject, into=None, ops=None, status="validated", **settings):
    """The pass fires, the result verifies, reloads and validates, and a second run changes nothing.

    `into` is the expected graph as terms, and `ops` its operators in order. Returns the result.
    """
    original = as_model(subject)
    untouched = text(original)
    if status == "not validated":  # such a result is given only with validation off
        with pytest.raises(NotValidatedError):
            rewritten(passes, original, **settings)
        settings["validate"] = False
    result, report = rewritten(passes, original, **settings)
    assert report.applied, str(report)
    assert report.validation.status == status, str(report)
    assert text(original) == untouched
    result = reloaded(result)
    if into is not None:
        assert text(result) == text(as_model(into))
    if ops is not None:
        assert [node.op for node in result.main.nodes] == list(ops), text(result)
    _, again = rewritten(passes, copy_model(result), **settings | {"validate": False})
    assert not again.applied, f"a second run changed it again:\n{again}\n{text(result)}"
    return result


def assert_declines(passes, subject, because, **settings):
    """The pass changes nothing, and gives a reason that contains `because`."""
    original = as_model(subject)
    result, report = rewritten(passes, original, validate=False, **settings)
    assert not report.applied and text(result) == text(original), text(result)
    reasons = [miss.reason for miss in report.near_misses]
    assert because and any(because in reason for reason in reasons), reasons
    shown.extend(("declines", name) for name in report.requested)


def assert_no_match(passes, subject, **settings):
    """The pass changes nothing, and has nothing to decline: its pattern is not there."""
    original = as_model(subject)
    result, report = rewritten(passes, original, validate=False, **settings)
    assert not report.applied and text(result) == text(original), text(result)
    assert not report.near_misses, report.near_misses


def assert_agrees(report, model):
    """For a random graph, some of whose outputs may be constant and so validate nothing."""
    verdict = report.validation
    is_excused = "only constants" in verdict.reason and ";" not in verdict.reason
    has_no_gap = verdict.coverage is None or not verdict.coverage.unchecked
    assert verdict.equal or (is_excused and has_no_gap), f"{report}\n{text(model)}"


def run_as_it_is(runtime, model, **settings):
    """In that runtime, against itself in LiteRT."""
    return run_on(runtime, model, model, CompareSettings(**settings))


def outputs_in(runtime, model, *arrays):
    """Of one call of the main graph."""
    with runtime.load(model) as device:
        device.compile(600)
        (outputs,) = device.run([(None, dict(enumerate(arrays)))], False, 600, False)
    assert isinstance(outputs, dict), outputs
    return list(outputs.values())


def corpus(pattern="*"):
    """Test parameters: the models under $CIRCLEPASS_CORPUS whose file name fits the pattern."""
    folder = os.environ.get("CIRCLEPASS_CORPUS")
    found = sorted(Path(folder).rglob(pattern)) if folder else []
    assert found or not folder, f"{folder} holds no {pattern}"
    return [pytest.param(p, id=p.name) for p in found if p.suffix in (".tflite", ".circle")]
