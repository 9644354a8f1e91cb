"""Nothing that a rule may read leads back to the caller's model."""

import copy
import json
import operator

import numpy as np
import pytest

from circlepass.formats import read_model
from circlepass.ir import Node
from circlepass.ir.copy import copy_model
from circlepass.ops.options import default_options
from circlepass.rewrite import build_graph, op
from circlepass.schema import FORMATS, schema_of
from tests.formats.files import content, pack
from tests.formats.test_round_trip import rich_model
from tests.support import f32, model_bytes, model_of, weights

CHANGES = [
    lambda options: operator.setitem(options, "beta", 2.0),
    lambda options: operator.delitem(options, "beta"),
    lambda options: operator.ior(options, {"beta": 2.0}),
    lambda options: options.update(beta=2.0),
    lambda options: options.setdefault("other", 2.0),
    lambda options: options.pop("beta"),
    lambda options: options.popitem(),
    lambda options: options.clear(),
]


@pytest.mark.parametrize("change", CHANGES)
def test_options_cannot_be_changed(change):
    x = f32("x", 2, 3)
    read, built = model_of(op.SOFTMAX(x)).main, build_graph([x], [op.SOFTMAX(x)])
    for options in (read.nodes[0].options, built.nodes[0].options, default_options("SOFTMAX")):
        with pytest.raises(TypeError, match="read-only"):
            change(options)


def test_options_cannot_be_replaced():
    with pytest.raises(AttributeError):
        Node("SOFTMAX", [], [], {}).options = {"beta": 2.0}


def test_options_read_as_a_dict():
    options, plain = Node("SOFTMAX", [], [], {"beta": 2.0}).options, {"beta": 2.0}
    assert options == plain == dict(**options) == copy.deepcopy(options)
    assert (repr(options), json.dumps(options)) == (repr(plain), json.dumps(plain))
    (options | {"beta": 3.0})["beta"] += 1
    assert options == plain


def test_values_in_options_are_read_only():
    given = {"list": [[1], 2], "array": np.int32([3]), "bytes": bytearray(b"4")}
    options = Node("CUSTOM", [], [], given).options
    assert options == {"list": ((1,), 2), "array": (3,), "bytes": b"4"}
    assert type(options["bytes"]) is bytes


@pytest.mark.parametrize("format", FORMATS)
def test_no_option_is_decoded_to_a_dict_or_a_list(format):
    schema = schema_of(format)
    names = {*schema.enums["BuiltinOptions"], *schema.enums["BuiltinOptions2"]} - {"NONE"}
    kinds = {field.kind.strip("[]") for name in names for field in schema.tables[name].values()}
    assert kinds.isdisjoint({*schema.tables, "union"})


def test_weights_cannot_be_made_writable():
    array = model_of(op.ADD(f32("x", 3), weights(3))).main.nodes[0].input(1).array
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.setflags(write=True)


def test_a_copy_has_its_own_blockwise_scales():
    source = rich_model()
    source.subgraphs[0].tensors[6].quantization.min = [-1.0]
    model = read_model(pack(source))
    twin = copy_model(model)
    first, second = (each.main.nodes[-1].input(0).scale_tensors for each in (model, twin))
    assert first and set(first.values()).isdisjoint(second.values())
    assert content(model_bytes(twin)) == content(pack(source))
