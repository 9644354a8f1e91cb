"""Models whose weights TFLite Micro has compressed into look-up tables."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

import circlepass
from circlepass.formats.decoder import Decoder
from circlepass.formats.encoder import Encoder, join
from circlepass.formats.metadata import _COMPRESSION_SCHEMA as SCHEMA
from tests.formats.files import (
    OPS,
    add_metadata,
    buffer,
    code,
    metadata_of,
    pack,
    small_model,
    tensor,
)
from tests.formats.test_round_trip import edited

NAME = "COMPRESSION_METADATA"
TABLE = np.float32([0.5, 2])


def compressed(model, *tensors):
    """One tensor of each graph in turn holds the indices 0, 1, 0, 1, 0, 1 into the table."""
    model.buffers += [buffer(b"\x54"), buffer(TABLE)]
    for graph, index in zip(model.subgraphs, tensors):
        graph.tensors[index].buffer = 3
    lookups = [[{"tensor": index, "value_buffer": 4, "index_bitwidth": 1}] for index in tensors]
    root = {"subgraphs": [{"lut_tensors": each} for each in lookups]}
    add_metadata(model, NAME, join(Encoder(SCHEMA).finish("Root", root)))
    return pack(model)


def with_second_graph(*tensors):
    model = small_model()
    outputs = list(range(len(tensors)))
    model.subgraphs.append(fb.SubGraphT(list(tensors), inputs=[], outputs=outputs, operators=[]))
    return model


def test_compressed_tensors_are_remapped_and_never_read():
    reread = circlepass.load(edited(compressed(small_model(), 4)))._content
    weights = reread.main.nodes[-1].input(1)
    values, width = weights.stored.lookup
    assert (weights.name, weights.array) == ("w", None)
    assert (bytes(values.view), width) == (TABLE.tobytes(), 1)


def test_a_last_graph_without_compressed_tensors_gets_no_entry():
    result = edited(compressed(with_second_graph(), 4))
    root = Decoder(memoryview(metadata_of(result)[NAME]), SCHEMA).root("Root")
    assert [len(graph["lut_tensors"]) for graph in root["subgraphs"]] == [1]


def test_tflite_micro_runs_the_result():
    runtime = pytest.importorskip("tflite_micro").runtime
    model = with_second_graph()
    model.operatorCodes[2:] = code(OPS.FULLY_CONNECTED), code(OPS.CALL_ONCE)
    model.subgraphs[0].tensors[5].shape = [2, 2]
    model.subgraphs[0].operators[-1].inputs.append(-1)
    options = fb.BuiltinOptions.CallOnceOptions, fb.CallOnceOptionsT(initSubgraphIndex=1)
    model.subgraphs[0].operators.insert(0, fb.OperatorT(3, [], [], *options))
    interpreter = runtime.Interpreter.from_bytes(edited(compressed(model, 4)))
    interpreter.set_input(np.full((2, 3), 20, np.float32), 0)
    interpreter.invoke()
    assert interpreter.get_output(0).tolist() == [[3, 4.5]] * 2


def test_the_metadata_goes_with_the_last_compressed_tensor():
    model = small_model()
    model.subgraphs[0].tensors.append(tensor("unused"))
    assert NAME not in metadata_of(edited(compressed(model, 6)))


def test_a_gap_in_the_list_of_graphs_is_refused():
    model = with_second_graph(tensor("used"))
    model.subgraphs[0].tensors.append(tensor("unused"))
    with pytest.raises(circlepass.ModelError, match="subgraph 0 would hold no compressed tensor"):
        edited(compressed(model, 6, 0))
