import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from circlepass.targets import runtimes
from tests.support import ROOT


def test_the_wheel_works_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    example = ROOT / "docs" / "examples" / "attention.tflite"
    command = [
        sys.executable,
        "-m",
        "circlepass",
        example,
        "--pass",
        "fc_to_bmm",
        "--strict",
        "-o",
        "out.circle",
    ]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True
    )
    assert (tmp_path / "out.circle").read_bytes()[4:8] == b"CIR0"


def test_each_runtime_is_an_extra():
    extras = WheelBuilder(str(ROOT)).metadata.core.optional_dependencies
    for name, runtime in runtimes().items():
        assert sorted(extras[name]) == sorted(runtime.installation.requirements)
