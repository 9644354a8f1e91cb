"""Operators that the tests of several flags build."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from circlepass.formats import model_bytes
from circlepass.ir import TensorType
from circlepass.rewrite import op
from tests.support import weights


def type_of(array):
    return TensorType(array.dtype.name.upper(), array.shape)


def custom(name, operands, *types, **attributes):
    """As the converter stores an operator under `allow_custom_ops`."""
    options = bytes(flexbuffers.Dumps(attributes))
    return op.CUSTOM(*operands, custom_code=name, custom_options=options).typed(*types)


def outputs_of(model, *inputs):
    interpreter = Interpreter(model_content=model_bytes(model, "tflite"))
    interpreter.allocate_tensors()
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], np.asarray(array))
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def conv(x, channels=4, seed=0, **options):
    filters = weights(channels, 3, 2, x.shape[3], seed=seed)
    return op.CONV_2D(x, filters, weights(channels, seed=seed), **options)


def dwconv(x, **options):
    return op.DEPTHWISE_CONV_2D(x, weights(1, 3, 2, x.shape[3]), weights(x.shape[3]), **options)


def tconv(x, **options):
    """With stride 2, a 4x3 window and 4 channels."""
    shape = [1, 2 * x.shape[1] + 2, 2 * x.shape[2] + 1, 4]
    options = {"padding": "VALID", "stride_h": 2, "stride_w": 2} | options
    return op.TRANSPOSE_CONV(shape, weights(4, 4, 3, x.shape[3]), x, weights(4), **options)


def fc(x, units=4, seed=0, **options):
    matrix = weights(units, x.shape[-1], seed=seed)
    return op.FULLY_CONNECTED(x, matrix, weights(units, seed=seed), **options)
