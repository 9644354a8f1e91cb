import flatbuffers
import numpy as np
import pytest
import tflite
from ai_edge_litert import schema_py_generated as fb
from circle_schema.v0_10.circle.Model import Model as CircleModel

import circlepass
from circlepass.formats import layout, read_model
from circlepass.memory.plan import fault_of
from circlepass.rewrite import op
from tests.formats.files import (
    OPS,
    add_metadata,
    buffer,
    code,
    content,
    metadata_of,
    pack,
    small_model,
    tensor,
    unpack,
)
from tests.support import f32, model_bytes, model_of, weights


def converted(data, format=None):
    return circlepass.load(data).to_bytes(format)


def without_reshape(data):
    """At other sizes than these the RESHAPE would do something."""
    passes, pinned = ["remove_unnecessary_reshape"], {"x": [2, 3]}
    return circlepass.optimize(data, passes, input_shapes=pinned, validate=False)


def edited(data):
    """After a rewrite that removes an operator, two tensors and a buffer, so that indices shift."""
    result = without_reshape(data)
    assert result.report.applied
    return result.model.to_bytes()


def rich_model():
    model = small_model()
    graph = model.subgraphs[0]
    sparse = fb.DimensionMetadataT(
        format=1,
        arraySegmentsType=3,
        arraySegments=fb.Uint8VectorT(values=[0, 3, 6]),
        arrayIndicesType=2,
        arrayIndices=fb.Uint16VectorT(values=[0, 1, 2] * 2),
    )
    blockwise = fb.BlockwiseQuantizationT(scales=7, zeroPoints=-1, blockSize=3)
    graph.tensors += [
        tensor(
            "blocks",
            type=9,
            buffer=3,
            quantization=fb.QuantizationParametersT(detailsType=2, details=blockwise),
        ),
        tensor("scales", [2, 1], type=1, buffer=4),
        tensor(
            "channels",
            type=9,
            buffer=3,
            quantization=fb.QuantizationParametersT(
                min=[-1], max=[2], scale=[0.5, 0.25, 2], zeroPoint=[0, 1, 2], quantizedDimension=1
            ),
        ),
        tensor(
            "sparse",
            buffer=2,
            sparsity=fb.SparsityParametersT(
                traversalOrder=[0, 1], dimMetadata=[fb.DimensionMetadataT(denseSize=2), sparse]
            ),
        ),
        tensor("state", isVariable=True),
        tensor(
            b"\xff not utf-8",
            [],
            quantization=fb.QuantizationParametersT(
                detailsType=1, details=fb.CustomQuantizationT(custom=[1, 2, 3])
            ),
        ),
        tensor(
            "list",
            [7],
            type=14,
            shapeSignature=[-1],
            variantTensors=[fb.VariantSubTypeT(shape=[2], type=2, hasRank=True)],
        ),
        tensor(None),
    ]
    model.buffers += [buffer(bytes(range(6))), buffer(np.float16([1, 2]))]
    model.operatorCodes.append(code(OPS.CUSTOM, customCode="Vendor", version=7))
    graph.operators.append(
        fb.OperatorT(
            opcodeIndex=3,
            inputs=[6, -1, 8, 9, 10],
            outputs=[12],
            intermediates=[11],
            customOptions=[9, 8, 7],
            mutatingVariableInputs=[False] * 4 + [True],
            debugMetadataIndex=4,
        )
    )
    graph.outputs.append(12)
    model.signatureDefs = [
        fb.SignatureDefT(
            signatureKey="run",
            inputs=[fb.TensorMapT("a", 0)],
            outputs=[fb.TensorMapT("b", 5), fb.TensorMapT("inner", 3)],
        )
    ]
    model.description = "rich"
    add_metadata(model, "notes", b"kept")
    model.metadataBuffer = [5]
    return model


def test_every_feature_survives():
    data = pack(rich_model())
    assert content(converted(data)) == content(data)


def test_every_feature_survives_a_trip_through_circle():
    data = pack(rich_model())
    circle = converted(data, "circle")
    assert CircleModel.GetRootAs(circle).Subgraphs(0).Tensors(6).Quantization().DetailsType() == 3
    assert content(converted(circle, "tflite")) == content(data)


def test_indices_follow_a_rewrite():
    model = unpack(edited(pack(rich_model())))
    graph = model.subgraphs[0]
    by_name = {each.name: each for each in graph.tensors}
    scales = graph.tensors[by_name[b"blocks"].quantization.details.scales]
    assert scales.name == b"scales"
    assert bytes(model.buffers[scales.buffer].data) == np.float16([1, 2]).tobytes()
    assert by_name[b"blocks"].buffer == by_name[b"channels"].buffer
    assert graph.tensors[graph.operators[-1].intermediates[0]].name == b"\xff not utf-8"
    assert [graph.tensors[m.tensorIndex].name for m in model.signatureDefs[0].outputs] == [
        b"y",
        b"tanh",
    ]
    assert bytes(model.buffers[model.metadataBuffer[0]].data) == b"kept"
    assert b"same" not in by_name and b"shape" not in by_name


def test_buffers_are_aligned_for_an_independent_reader():
    data = edited(pack(rich_model()))
    model, start = tflite.Model.GetRootAs(data), np.frombuffer(data, np.uint8).ctypes.data
    arrays = [model.Buffers(i).DataAsNumpy() for i in range(1, model.BuffersLength())]
    assert arrays and all((array.ctypes.data - start) % 16 == 0 for array in arrays)
    tensors = (model.Subgraphs(0).Tensors(i) for i in range(model.Subgraphs(0).TensorsLength()))
    channels = next(each for each in tensors if each.Name() == b"channels")
    assert (channels.Quantization().ZeroPointAsNumpy().ctypes.data - start) % 8 == 0


class FutureOptions:
    """An options table with a number that looks like an offset, a vector and a string."""

    def Pack(self, builder):
        vector, text = builder.CreateNumpyVector(np.int64([5, 6, 7])), builder.CreateString("new")
        builder.StartObject(9)
        builder.PrependInt32Slot(6, 8, 0)
        builder.PrependUOffsetTRelativeSlot(7, vector, 0)
        builder.PrependUOffsetTRelativeSlot(8, text, 0)
        return builder.EndObject()


@pytest.mark.parametrize(("number", "tag"), [(OPS.ADD, fb.BuiltinOptions.AddOptions), (900, 240)])
def test_unknown_operators_and_options_survive(number, tag):
    model = small_model()
    model.operatorCodes[2] = code(number)
    last = model.subgraphs[0].operators[-1]
    last.builtinOptionsType, last.builtinOptions = tag, FutureOptions()
    data = edited(pack(model))
    root = tflite.Model.GetRootAs(data)
    operator = root.Subgraphs(0).Operators(1)
    table = operator.BuiltinOptions()
    assert root.OperatorCodes(operator.OpcodeIndex()).BuiltinCode() == number
    assert operator.BuiltinOptionsType() == tag
    assert table.Get(flatbuffers.number_types.Int32Flags, table.Pos + table.Offset(16)) == 8
    assert table.GetVectorAsNumpy(
        flatbuffers.number_types.Int64Flags, table.Offset(18)
    ).tolist() == [5, 6, 7]
    assert table.String(table.Pos + table.Offset(20)) == b"new"
    with pytest.raises(circlepass.ModelError, match="Circle"):
        converted(data, "circle")


def test_unknown_field_that_may_hold_an_index_is_refused():
    class FutureTensor:
        def Pack(self, builder):
            builder.StartObject(20)
            builder.PrependInt32Slot(19, 3, 0)
            return builder.EndObject()

    model = small_model()
    model.subgraphs[0].tensors.append(FutureTensor())
    with pytest.raises(circlepass.ModelError, match="field 19 of its Tensor table"):
        circlepass.load(pack(model))


def test_the_other_format_lacks_an_operator():
    norm = op.RMS_NORM(f32("x", 1, 2, 4), weights(4), epsilon=1e-5)
    with pytest.raises(circlepass.ModelError, match="TFLite has no operator RMS_NORM"):
        converted(model_bytes(model_of(norm, format="circle")), "tflite")


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"type": fb.TensorType.INT2}, "INT2"), ({"externalBuffer": 3}, "external_buffer")],
)
def test_the_other_format_lacks_a_type_or_field(fields, named):
    model = small_model()
    model.subgraphs[0].tensors.append(tensor("odd", **fields))
    with pytest.raises(circlepass.ModelError, match=f"Circle has no .*{named}"):
        converted(pack(model), "circle")


def with_data_outside():
    model = small_model()
    model.buffers[2] = fb.BufferT(offset=4096, size=24)
    model.operatorCodes[1] = code(OPS.CUSTOM, customCode="Vendor")
    custom = model.subgraphs[0].operators[1]
    custom.largeCustomOptionsOffset, custom.largeCustomOptionsSize = 4128, 5
    return (
        pack(model).ljust(4096, b"\0")
        + np.arange(6, dtype=np.float32).tobytes()
        + bytes(8)
        + b"hello"
    )


def test_data_after_the_flatbuffer_is_moved_and_readdressed():
    data = with_data_outside()
    assert len(converted(data)) < len(data)
    assert content(converted(data)) == content(data)
    after = content(edited(data))
    assert after["buffers"][1]["data"] == np.arange(6, dtype=np.float32).tobytes()
    assert after["subgraphs"][0]["operators"][0]["largeCustomOptionsOffset"] == b"hello"


def test_weights_move_outside_when_the_flatbuffer_would_overflow(monkeypatch):
    data = model_bytes(model_of(op.FULLY_CONNECTED(f32("x", 2, 64), weights(32, 64), weights(32))))
    monkeypatch.setattr(layout, "MAX_INLINE_BYTES", 4096)
    result = converted(data)
    (outside,) = [each for each in unpack(result).buffers if each.offset > 1]
    assert (outside.size, outside.offset % 16) == (32 * 64 * 4, 0)
    monkeypatch.undo()
    assert circlepass.compare(data, result).worst.error == 0


def test_memory_plan_is_kept_until_the_graph_changes():
    model = small_model()
    add_metadata(model, "OfflineMemoryAllocation", np.int32([1, 1, 6, 0, -1, 32, 0, -1, 32]))
    data = pack(model)
    assert "OfflineMemoryAllocation" in metadata_of(converted(data))
    result = without_reshape(data)
    assert not result.report.warnings and fault_of(read_model(result.model.to_bytes())) == ""
    other = circlepass.optimize(data, target="tflite", input_shapes={"x": [2, 3]})
    assert "OfflineMemoryAllocation" in other.report.warnings[0]
    assert metadata_of(other.model.to_bytes()) == {}


def test_control_dependencies_are_remapped():
    model = small_model()
    add_metadata(model, "model_control_dependencies", bytes([1, 1, 1, 2 * 1, 2 * 2]))
    assert metadata_of(edited(pack(model)))["model_control_dependencies"] == bytes([1, 1, 1, 0, 2])


def test_versions_are_right_for_what_a_rewrite_made():
    graph = op.FULLY_CONNECTED(f32("x", 2, 3), f32("w", 4, 3), None)
    model = unpack(model_bytes(model_of(graph)))
    add_metadata(model, "min_runtime_version", b"1.5.0".ljust(16, b"\0"))
    result = circlepass.optimize(pack(model), ["fc_to_bmm"])
    assert "minimum runtime version: 1.5.0 -> 2.3.0" in str(result.report)
    assert metadata_of(result.model.to_bytes())["min_runtime_version"] == b"2.3.0".ljust(16, b"\0")


def test_subgraphs_that_nothing_calls_survive():
    model = small_model()
    model.subgraphs.append(
        fb.SubGraphT(name="spare", tensors=[tensor("t")], inputs=[0], outputs=[0])
    )
    assert [graph.name for graph in unpack(edited(pack(model))).subgraphs] == [None, b"spare"]
