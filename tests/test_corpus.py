"""Runs on every model under $CIRCLEPASS_CORPUS; skipped without it."""

import contextlib
import io
import zipfile

import pytest

import circlepass
from circlepass.formats import read_model
from circlepass.validate.traits import needs_other_runtime
from tests.formats.files import content
from tests.support import corpus, interface

REFUSED = ("person_detect.tflite", "svdf_quantized.tflite")  # LiteRT finds them malformed


def should_run(path):
    """Without this a broken interpreter, which refuses everything, would pass every test."""
    return path.name not in REFUSED and not needs_other_runtime(read_model(path))


def attached_files(data):
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
    return {}


@pytest.mark.parametrize("path", corpus())
def test_convert_keeps_the_content_and_the_outputs(path):
    before, after = path.read_bytes(), circlepass.load(path).to_bytes()
    assert content(after) == content(before)
    assert attached_files(after) == attached_files(before)
    comparison = circlepass.compare(before, after)
    assert comparison.status != "outputs differ"
    assert comparison.outputs or not should_run(path), comparison
    assert all(difference.error == 0 for difference in comparison.outputs.values())


@pytest.mark.parametrize("path", corpus())
def test_core_passes_validate(path):
    result = circlepass.optimize(path, ["fc_to_bmm", "remove_unnecessary_reshape"], validate=False)
    assert interface(result.model._content) == interface(circlepass.load(path)._content)
    if result.report.applied:
        comparison = circlepass.compare(path, result.model)
        assert comparison.status != "outputs differ"
        assert comparison.outputs or not should_run(path), comparison


@pytest.mark.parametrize("path", corpus())
def test_default_pipeline_validates_and_settles(path):
    original = circlepass.load(path)
    result = circlepass.optimize(original)  # raises if the outputs differ
    assert interface(result.model._content) == interface(original._content)
    assert result.report.validation.outputs or not should_run(path), result.report
    written = result.model.to_bytes()
    again = circlepass.optimize(written, validate=False)
    assert not again.report.applied
    assert again.model.to_bytes() == written
