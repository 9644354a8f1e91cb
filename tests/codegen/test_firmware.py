"""The generated source, compiled with the system's compiler."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import circlepass
from circlepass.codegen.resolver import registrations
from circlepass.formats import model_bytes, read_model
from circlepass.formats.metadata import OFFLINE_PLAN
from circlepass.formats.writer import stripped_bytes
from circlepass.ir import Graph, Model, Node, TensorType, Value
from circlepass.memory.plan import fault_of, with_plan
from circlepass.rewrite import op
from circlepass.surgery.interface import signature_for
from circlepass.targets.micro.results import are_identical
from tests.support import ROOT, as_model, f32, i8, needs_micro

EXAMPLES = ROOT / "docs" / "examples"
GRU = EXAMPLES / "gestures.tflite"
COMPILER = shutil.which("c++")
pytestmark = pytest.mark.filterwarnings("ignore:wrote no self-test")


def output_of(folder, statements):
    if COMPILER is None:
        pytest.skip("it needs a C++ compiler")
    program = f'#include <stdio.h>\n#include "model.h"\nint main() {{ {statements} }}\n'
    (folder / "main.cc").write_text(program)
    command = [COMPILER, "-std=c++11", "-Wall", "-Werror", "main.cc", "model.cc", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.run([folder / "main"], capture_output=True, check=True).stdout


def test_the_array_is_aligned_and_is_the_model(cli, tmp_path):
    assert cli("firmware", GRU, "-o", tmp_path / "model.cc").status == 0
    printed = output_of(
        tmp_path,
        'printf("%d %d ", (int)((uintptr_t)model_data % 16), MODEL_ARENA_SIZE);'
        "fwrite(model_data, 1, model_data_len, stdout);",
    )
    assert printed == b"0 %d " % circlepass.check(GRU, "micro").arena + GRU.read_bytes()
    added = re.findall(r"resolver\.(Add\w+)", (tmp_path / "model.cc").read_text())
    assert len(added) == len(circlepass.check(GRU, "micro").register) and "AddWhile" in added


def test_names_become_identifiers(tmp_path):
    hostile = i8('a */\n#error "b\\', 1, 4, scale=0.1, zero_point=-3)
    outputs = [op.DEQUANTIZE(hostile), f32("A-Error:B", 2, 3) + f32("名", 3)]
    circlepass.firmware(model_bytes(as_model(outputs)), tmp_path / "model.cc")
    printed = output_of(
        tmp_path,
        "int shape[] = MODEL_INPUT_A_ERROR_B_SHAPE; model_input_a_error_b_1_t one = 1;"
        'printf("%d %d %d %d %d", shape[1], MODEL_INPUT_A_ERROR_B_1_SCALE == 0.1f,'
        "1-MODEL_INPUT_A_ERROR_B_1_ZERO_POINT, (int)sizeof one, MODEL_INPUT_2_BYTES);",
    )
    assert printed == b"3 1 4 1 12"


@needs_micro
def test_the_self_test_holds_a_sample_and_its_result(tmp_path):
    x = np.float32([[1, -2, 3]])
    circlepass.firmware(model_bytes(as_model(op.ABS(f32("x", 1, 3)))), tmp_path / "m.cc", inputs=x)
    arrays = re.findall(r"test_\w+\[\] = \{(.*?)\}", (tmp_path / "m.cc").read_text(), re.DOTALL)
    stored = [bytes.fromhex(re.sub(r"0x|,", "", each)) for each in arrays]
    assert stored == [x.tobytes(), abs(x).tobytes()]


def test_stripping_keeps_the_plan_and_the_results():
    model = with_plan(read_model(GRU))
    data = stripped_bytes(model)
    bare = read_model(data)
    assert len(data) < 0.9 * GRU.stat().st_size and b"motion" not in data
    assert [entry.name for entry in bare.metadata] == [OFFLINE_PLAN] and fault_of(bare) == ""
    assert are_identical(model, bare, 0, None) is not False


def test_a_signature_that_the_firmware_cannot_call_is_named(tmp_path):
    first, second = (as_model(each(f32("x", 3))).main for each in (op.ABS, op.TANH))
    model = Model([first, second], signatures=[signature_for(second, "decode")])
    with pytest.warns(circlepass.CirclepassWarning, match="and not 'decode'"):
        circlepass.firmware(model_bytes(model), tmp_path / "m.cc")


def test_two_of_velas_operators_may_fill_one_tensor(tmp_path):
    x, y = (Value(TensorType("INT8", (4,)), name) for name in "xy")
    graph = Graph([x])
    for _ in range(2):
        graph.add(Node("CUSTOM", [x], [Value(y.type)], {"custom_code": "ethos-u"}))
    for node in graph.nodes:
        node.outputs = [y]
    graph.set_outputs([y])
    data = model_bytes(Model([graph]))
    assert circlepass.check(data, "micro").accepted
    assert circlepass.firmware(data, tmp_path / "m.cc").operators == ["AddEthosU"]
    first, second = read_model(stripped_bytes(read_model(data))).main.nodes
    assert list(first.stored.table["outputs"]) == list(second.stored.table["outputs"]) == [1]


def test_irregular_operators_are_registered():
    graph = Graph()
    for name in ("ethos-u", "SignalPCAN", "SignalRfft", "CIRCULAR_BUFFER"):
        graph.add(Node("CUSTOM", [], [], {"custom_code": name}))
    for name in ("L2_POOL_2D", "SELECT_V2", "PADV2"):
        graph.add(Node(name, [], [], {}))
    methods = "AddCircularBuffer AddEthosU AddL2Pool2D AddPCAN AddPadV2 AddRfft AddSelectV2"
    assert registrations(Model([graph])) == methods.split()


@pytest.mark.parametrize(
    ("model", "arguments", "status", "message"),
    [
        (EXAMPLES / "classifier.tflite", ["m.cc"], 1, "refuses GELU"),
        (GRU, ["m.h"], 2, "must end in .cc"),
        (GRU, ['a"b.cc'], 2, "#include"),
        (GRU, ["m.cc", "--name", "1;"], 2, "C identifier"),
        (GRU, ["none/m.cc"], 2, "folder does not exist"),
    ],
)
def test_nothing_is_written_for_a_wrong_request(cli, tmp_path, model, arguments, status, message):
    outcome = cli("firmware", model, "-o", tmp_path / arguments[0], *arguments[1:])
    assert outcome.status == status and message in outcome.err and not list(tmp_path.iterdir())
