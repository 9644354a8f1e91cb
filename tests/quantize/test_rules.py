"""Each row of ops/integers.py, held to LiteRT's builtin kernels and to XNNPACK."""

from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from circlepass.ops.integers import RULES
from circlepass.quantize.build import Source
from circlepass.quantize.calibrate import ranges_of
from circlepass.quantize.dataset import generated_calls
from circlepass.quantize.lstm import LSTM
from circlepass.quantize.precisions import DTYPES
from circlepass.quantize.running import Meter, decibels
from circlepass.quantize.weights import Store, Techniques
from scripts.operator_models import operator_models

# A wrong rule gives about 0 dB. A right one in int8 may give little, as ARG_MAX does on near ties.
LEAST_SNR = {"int8": 12, "int16": 40}
OF_POSITIVE_NUMBERS = {"LOG", "RSQRT", "SQRT", "DIV"}
IN_OTHER_TESTS = {"WHILE", "IF", "READ_VARIABLE", "ASSIGN_VARIABLE", LSTM}


@cache
def examples():
    found = defaultdict(list)
    for _, model in operator_models(only=" float32,"):
        node = list(model.main.nodes)[-1]
        if not any(value.type.is_quantized for value in node.operands):
            found[node.op].append(model)
    return found


@pytest.mark.parametrize("name", sorted(RULES.keys() - IN_OTHER_TESTS))
def test_the_kernels_follow_the_rule(name):
    model = examples()[name][0]
    node, calls = list(model.main.nodes)[-1], generated_calls(model, 0)
    if name in OF_POSITIVE_NUMBERS:
        calls = [call._replace(arrays=[np.abs(a) + 0.5 for a in call.arrays]) for call in calls]
    source = Source(model, ranges_of(model, calls, True), Store(model, {}))
    meters = [Meter(model, calls, delegated) for delegated in (False, True)]
    for precision in (each for each in LEAST_SNR if DTYPES[each] in RULES[name].dtypes):
        built = source.build({node: precision}, Techniques())
        (new,) = (each for each in built.main.nodes if each.op == name)
        assert all(value.type.dtype != "FLOAT32" for value in (*new.operands, *new.outputs))
        assert min(decibels(meter.noise(built)) for meter in meters) > LEAST_SNR[precision]
