"""Bytes that no table accounts for are kept, or the file is refused."""

import io
import struct
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb
from flatbuffers import flexbuffers

import circlepass
from circlepass.formats import files
from tests.formats.files import OPS, add_metadata, buffer, code, content, pack, small_model, unpack
from tests.formats.test_round_trip import converted, edited

CODE = bytes(range(100))  # it starts with a zero, as padding does
WEIGHTS = np.arange(6, dtype=np.float32).tobytes()
MEMBERS = {"labels.txt": b"cat\ndog\n", "vocab.txt": b"a" * 1000}


def with_custom_operator(name="Vendor", **options):
    model = small_model()
    model.operatorCodes[1] = code(OPS.CUSTOM, customCode=name)
    model.subgraphs[0].operators[1].customOptions = list(flexbuffers.Dumps(options))
    return model


def compiled():
    return with_custom_operator("DISPATCH_OP", bytecode_offset=4096, bytecode_size=len(CODE))


def with_own_metadata():
    add_metadata(model := small_model(), "payload_offset", b"4096")
    return model


def laid_out(model, parts):
    """The flatbuffer, then each part at its offset."""
    for offset, part in parts.items():
        if part is WEIGHTS:
            model.buffers[2] = fb.BufferT(offset=offset, size=len(part))
    data = pack(model)
    for offset, part in sorted(parts.items()):
        data = data.ljust(offset, b"\0") + part
    return data


def weights_of(data):
    model = content(data)
    (index,) = [t["buffer"] for t in model["subgraphs"][0]["tensors"] if t["name"] == b"w"]
    return model["buffers"][index]["data"]


def grown(data):
    model = circlepass.load(data)
    model._content.set_metadata("CONVERSION_METADATA", bytes(1024))
    return model.to_bytes()


ORDERS = {
    "code": {4096: CODE},
    "code, weights": {4096: CODE, 8192: WEIGHTS},
    "weights, code": {2048: WEIGHTS, 4096: CODE},
    "code, weights, more": {4096: CODE, 4208: WEIGHTS, 4232: b"more"},
}


@pytest.mark.parametrize("parts", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("make", [compiled, with_custom_operator, with_own_metadata])
def test_bytes_that_may_be_addressed_stay_at_their_offset(make, parts):
    data = laid_out(make(), parts)
    assert converted(data) == data
    result = edited(data)
    assert weights_of(result) == WEIGHTS
    assert all(result[at:].startswith(part) for at, part in parts.items() if part is not WEIGHTS)


@pytest.mark.parametrize("parts", ORDERS.values(), ids=ORDERS)
def test_bytes_that_nothing_can_address_move(parts):
    data = laid_out(small_model(), parts)
    for result in (edited(data), grown(data), converted(data, "circle")):
        assert weights_of(result) == WEIGHTS and all(part in result for part in parts.values())


@pytest.mark.parametrize("program", [CODE, bytes(len(CODE))])
def test_the_flatbuffer_may_grow_up_to_the_npu_code(program):
    data = laid_out(compiled(), {4096: program, 8192: WEIGHTS})
    for result in (grown(data), converted(data, "circle")):
        assert result[4096:].startswith(program) and weights_of(result) == WEIGHTS


def test_a_flatbuffer_that_outgrows_its_place_is_refused():
    with pytest.raises(circlepass.ModelError, match="cannot move"):
        grown(pack(with_custom_operator()) + CODE)


def test_a_converters_leftover_moves_and_does_not_grow():
    once = grown(pack(with_custom_operator()) + b"leftover")
    assert once.endswith(b"leftover") and converted(once) == once


def test_a_converters_leftover_is_no_reason_to_leave_weights_unaligned():
    data = pack(small_model()) + b"leftover"
    assert data.index(WEIGHTS) % 16 and converted(data).index(WEIGHTS) % 16 == 0


def test_a_buffer_that_only_a_custom_operator_can_mean_keeps_its_index():
    for model, is_kept in ((with_custom_operator(buffer=3), True), (small_model(), False)):
        model.buffers.append(buffer(CODE))
        held = [
            bytes(b.data if b.data is not None else b"")
            for b in unpack(edited(pack(model))).buffers
        ]
        assert held[3] == CODE if is_kept else CODE not in held


def zipped(start, comment=b""):
    file = io.BytesIO(start)
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = comment
        for (name, data), method in zip(MEMBERS.items(), (0, zipfile.ZIP_DEFLATED)):
            archive.writestr(name, data, method)
    return file.getvalue()


@pytest.mark.parametrize("is_zip64", [False, True])
@pytest.mark.parametrize(("before", "after"), [(b"", b""), (b"before", b""), (b"", b"signature")])
def test_an_archive_is_kept_with_all_around_it(monkeypatch, is_zip64, before, after):
    if is_zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = zipped(pack(small_model()) + before, b"licence") + after
    for result in (converted(data), edited(data), grown(data), converted(data, "circle")):
        assert before + b"PK\x03\x04" in result and result.endswith(b"licence" + after)
        with zipfile.ZipFile(io.BytesIO(result)) as archive:
            assert {name: archive.read(name) for name in archive.namelist()} == MEMBERS
        (directory,) = struct.unpack_from("<I", result, result.rindex(b"PK\x05\x06") + 16)
        assert result[directory : directory + 4] == b"PK\x01\x02"  # counted from the file's start


def test_an_archive_that_counts_from_its_own_start_does_not_change():
    archive = zipped(b"")
    assert edited(pack(small_model()) + archive).endswith(archive)


def test_an_archive_moves_unless_what_follows_it_may_be_addressed():
    data = zipped(pack(with_custom_operator()))
    assert len(edited(data)) < len(data)
    assert edited(data + CODE)[len(data) :] == CODE


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("flags", [[], ["--pass", "fc_to_bmm"]], ids=["changed", "unchanged"])
@pytest.mark.parametrize(
    "data",
    [
        pack(small_model()),
        zipped(pack(small_model()), b"licence"),
        zipped(laid_out(compiled(), ORDERS["code, weights"])),
    ],
    ids=["plain", "archive", "all"],
)
def test_the_summary_gives_the_size_of_both_files(
    cli, tmp_path, monkeypatch, data, flags, is_mapped
):
    if is_mapped:
        monkeypatch.setattr(files, "MAP_ABOVE", 0)
    (tmp_path / "in.tflite").write_bytes(data)
    out = cli(tmp_path / "in.tflite", "--no-validate", *flags).out
    result = (tmp_path / "in.opt.tflite").read_bytes()
    assert f"bytes: {len(data):,} -> {len(result):,}\n" in out and weights_of(result) == WEIGHTS
