"""Compiles a model with Vela, for an Ethos-U55. There is no emulator, so nothing is computed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from circlepass.formats import read_model
from circlepass.targets.placement import require_all_on_npu
from circlepass.validate.file_runner import FileRunner
from circlepass.validate.installation import Installation
from circlepass.validate.runner import Arithmetic, Runtime

ACCELERATOR = "ethos-u55-128"  # the U65 and the U85 take all that it takes
NPU_OPERATOR = "ethos-u"


class VelaRunner(FileRunner):
    installation = Installation("vela", ["ethos-u-vela"])

    def compile(self, seconds: float) -> None:
        self.in_child(f"{__name__}:compile_file", str(self.path), str(self.folder), seconds=seconds)
        compiled = read_model((self.folder / f"{self.path.stem}_vela.tflite").read_bytes())
        require_all_on_npu(compiled, NPU_OPERATOR)

    def cause(self, printed: str) -> str:
        return " ".join(re.findall(r"(?im)^.*(?:error|assert).*$", printed))


RUNTIME = Runtime("vela", VelaRunner.installation, VelaRunner, Arithmetic.NONE)


def compile_file(path: str, folder: str, *options: str) -> Iterator[None]:
    """In the child."""
    from ethosu.vela import vela

    arguments = [path, "--output-dir", folder, "--accelerator-config", ACCELERATOR, *options]
    if status := vela.main(arguments):
        raise RuntimeError(f"Vela ended with status {status}")
    yield
