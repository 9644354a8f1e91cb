"""The user's samples: every one is run, or the run says which is not."""

import codecs

import numpy as np
import pytest

import circlepass
from circlepass import UsageError
from circlepass.formats import model_bytes, write_model
from circlepass.ir import Model, Signature
from circlepass.rewrite import build_graph, op
from circlepass.validate.entries import shared_entries
from circlepass.validate.samples import user_samples
from circlepass.validate.sources import read_samples
from tests.support import as_model, f32, i8, i32, model_of, reloaded, tensor, weights
from tests.validate.subjects import dense, vendor

PLAIN, RARE = np.ones((1, 3), np.float32), np.float32([[1, 1, 5e6]])


def compare(inputs, names="x"):
    """Two models that part only above a million, where no generated input goes."""
    x, *others = (f32(name, 1, 3) for name in names)
    total = op.ADD(x, others[0]) if others else op.NEG(op.NEG(x))
    models = (model_bytes(model_of(y)) for y in (total, op.MINIMUM(total, 1e6)))
    return circlepass.compare(*models, inputs=inputs)


def fed(inputs, *subject):
    model = as_model(*subject)
    samples = user_samples(read_samples(inputs), shared_entries(model, model), may_resize=True)
    return [sample.calls for sample in samples]


def one_file_twice(folder, last):
    with open(folder / "a.npy", "wb") as file:
        np.save(file, PLAIN)
        np.save(file, last)
    return folder / "a.npy"


def an_array_a_sample(folder, last):
    np.savez(folder / "a.npz", PLAIN, last)
    return folder / "a.npz"


def one_key(folder, last):
    np.savez(folder / "a.npz", digits=[PLAIN, last], labels=[3, 4])
    return f"{folder}/a.npz:digits"


def two_sources(folder, last):
    np.save(folder / "a.npy", PLAIN)
    last.tofile(folder / "b c.bin")
    return [folder / "a.npy", str(folder / "b c.bin")]


def a_folder(folder, last):
    two_sources(folder, last)
    (folder / ".DS_Store").write_text("litter")
    return folder


def a_glob(folder, last):
    two_sources(folder, last)
    (folder / "notes.md").write_text("not asked for")
    return f"{folder}/[ab]*"


def a_list(folder, last):
    two_sources(folder, last)
    text = f"# as Notepad saves it\r\na.npy\r\n\r\n{folder / 'b c.bin'} \r\n"
    (folder / "list.txt").write_bytes(codecs.BOM_UTF8 + text.encode())
    return folder / "list.txt"


def a_list_from_powershell(folder, last):
    two_sources(folder, last)
    (folder / "list.txt").write_text("a.npy\r\nb c.bin\r\n", encoding="utf-16")
    return folder / "list.txt"


def a_representative_dataset(_, last):
    def dataset():
        buffer = PLAIN.copy()
        yield [buffer]
        buffer[:] = last
        yield {"x": buffer}
        buffer[:] = 0

    return dataset


@pytest.mark.parametrize(
    "source",
    [
        *(one_file_twice, an_array_a_sample, one_key, two_sources, a_folder, a_glob, a_list),
        a_list_from_powershell,
        a_representative_dataset,
        lambda _, last: iter([PLAIN, last]),
    ],
)
def test_the_last_sample_of_each_source_is_run(tmp_path, source):
    found = compare(source(tmp_path, PLAIN))
    assert found.equal and "2 samples ran" in str(found)
    assert compare(source(tmp_path, RARE)).status == "outputs differ"


@pytest.mark.parametrize("shape", [(1, 3), (3,), (4, 3), (4, 1, 3)])
@pytest.mark.parametrize("names", [("a", "b"), ("arr_0", "arr_1")])
def test_samples_for_two_inputs(tmp_path, shape, names):
    array = np.zeros(shape)
    array.flat[-1] = 5e6
    np.savez(tmp_path / "in.npz", **dict.fromkeys(names, array))
    assert compare(None, "ab").equal
    assert compare(tmp_path / "in.npz", "ab").status == "outputs differ"


def test_each_input_may_have_a_file_of_its_own(tmp_path):
    subject = model_of(op.ADD(f32("a", 1, 3), f32("b", 1, 3)))
    np.save(tmp_path / "a.npy", PLAIN)
    np.save(tmp_path / "b.npy", RARE)
    np.concatenate([PLAIN, RARE]).tofile(tmp_path / "both.raw")
    (tmp_path / "list.txt").write_text('a.npy "b.npy"\n')
    for names in (["b.npy", "a.npy"], ["both.raw"], ["list.txt"]):
        (calls,) = fed([tmp_path / name for name in names], subject)
        assert (calls[None][0] == PLAIN).all() and (calls[None][1] == RARE).all()


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("1,2,3"), "not a .npy or .npz"),
        (lambda path: path.write_bytes(b"PK\x03\x04 cut short"), "zip"),
        (lambda path: np.savez(path), "no array"),
        (lambda path: np.savez(path, c=np.ones(3), d=np.ones(3)), "the model's inputs are"),
        (lambda path: np.savez(path, a=PLAIN, b=PLAIN, c=PLAIN), "'c' cannot be used"),
        (lambda path: np.savez(path, PLAIN, PLAIN, PLAIN), "'arr_2' cannot be used"),
        (lambda path: np.savez(path, a=np.ones(5), b=np.ones(5)), "does not fit"),
        (lambda path: np.savez(path, a=np.ones((2, 3)), b=np.ones((3, 3))), "numbers of samples"),
        (lambda path: np.savez(path, a=np.array([{}]), b=np.ones(3)), "pickle"),
        (lambda path: np.savez(path, a=np.array(["x"] * 3), b=np.ones(3)), "cannot feed"),
    ],
)
def test_a_bad_archive_is_named(tmp_path, write, cause):
    write(tmp_path / "in.npz")
    with pytest.raises(UsageError, match=f"in.npz: .*{cause}"):
        compare(tmp_path / "in.npz", "ab")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("short.bin", b"123", "short.bin: 3 raw bytes are not one sample"),
        ("cat.png", b"123456789012", "cat.png: it is no image"),
        ("cat.wav", b"123456789012", "cat.wav: this kind of file is not read"),
        ("cat.h5", b"123456789012", "cat.h5: not an HDF5 file"),
        ("list.txt", b"\nmissing.npy", "missing.npy: No such file"),
        ("list.txt", b"# nothing", "list.txt: it holds no sample"),
    ],
)
def test_another_bad_source_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        compare(tmp_path / name)


def test_files_are_paired_within_their_folder(tmp_path):
    for name in ("0/a.npy", "1/a.npy", "1/b.npy", "2/b.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, PLAIN)
    with pytest.raises(UsageError, match=r"0.a.npy: 'a' cannot be used"):
        compare(tmp_path, "ab")


@pytest.mark.parametrize("nothing", ["", [], lambda: None])
def test_a_source_without_samples_is_refused(nothing):
    with pytest.raises(UsageError, match=r"no sample|empty"):
        compare(nothing)


def test_each_row_of_an_open_batch_is_a_sample_with_its_own_scale():
    x = f32("x", -1, 4)
    a, b = (model_bytes(model_of(y)) for y in (op.ABS(x), op.MINIMUM(op.ABS(x), 1e6)))
    rows = np.float32([[1, 2, 3, 4], [9e5, 2, 3, 4]])
    assert "2 samples ran" in str(circlepass.compare(a, b, inputs=rows))
    off = model_bytes(model_of(op.SELECT_V2(op.EQUAL(x, 3.0), 3.1, op.ABS(x))))
    assert "the sample inputs" in circlepass.compare(a, off, inputs=rows * [[1], [9]]).reason


def test_rows_fill_a_fixed_batch():
    assert len(fed(np.ones((8, 3)), op.ABS(f32("x", 4, 3)))) == 2


def test_labels_beside_the_samples_are_not_dropped(tmp_path):
    one_key(tmp_path, PLAIN)
    with pytest.raises(UsageError, match=r"a.npz \(labels\): .* does not fit"):
        compare(tmp_path / "a.npz")
    with pytest.raises(UsageError, match="did you mean digits"):
        compare(f"{tmp_path}/a.npz:digit")


def test_a_sample_on_which_the_original_fails_is_named(cli, tmp_path):
    write_model(model_of(op.GATHER(weights(5, 4), i32("i", 1))), model := tmp_path / "m.tflite")
    np.save(tmp_path / "i.npy", [[0], [1], [99], [2]])
    status, _, err = cli(model, "--inputs", tmp_path / "i.npy")
    assert status == 2 and f"does not run on sample 3 of {tmp_path / 'i.npy'}" in err
    assert not (tmp_path / "m.opt.tflite").exists()


def test_samples_for_a_model_that_cannot_run_are_refused():
    with pytest.raises(UsageError, match="lacks the custom operator vendor"):
        circlepass.optimize(model_bytes(model_of(vendor(f32("x", 1, 3)))), inputs=PLAIN)


def test_samples_that_are_not_run_get_a_word():
    model = model_bytes(model_of(op.ABS(f32("x", 1, 3))))
    (warning,) = circlepass.optimize(model, inputs=PLAIN, validate=False).report.warnings
    assert "were not run" in warning


def test_a_key_goes_to_the_signature_that_has_it():
    signatures = []
    for key, name, depth in [("encode", "image", 8), ("decode", "code", 4), ("tag", "x", 8)]:
        x = f32(f"{key}_in", 1, depth)
        graph = build_graph([x], [dense(x, 2)], key)
        signatures.append(Signature(key, graph, [(name, x)], [("y", graph.outputs[0])]))
    model = reloaded(Model([each.graph for each in signatures], signatures=signatures))

    def takers(inputs):
        return [list(calls) for calls in fed(inputs, model)]

    assert takers({"image": np.ones((2, 8)), "code": np.ones(4)}) == [["encode"]] * 2 + [["decode"]]
    assert takers([("tag", {"x": np.ones(8)})]) == [["tag"]]
    assert takers(np.ones(8)) == [["encode", "tag"]]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (np.float32([0.5, -1.0]), [10, -20]),
        (np.float32([1, 2]), [20, 40]),
        (np.float32([0.5, 7.5]), [10, 127]),
        (np.int64([1, 2]), [1, 2]),
        (np.float32([100, 2]), [100, 2]),  # no real numbers of this input are that large
    ],
)
def test_a_quantised_input_takes_real_units_or_its_own_type(given, stored):
    ((array,),) = (calls[None].values() for calls in fed(given, op.ABS(i8("x", 2))))
    assert array.dtype == np.int8 and array.tolist() == stored


@pytest.mark.parametrize(
    ("given", "x"),
    [
        ([1, 300], i8("x", 2)),
        ([90.5, 200.5], i8("x", 2)),
        (np.uint8([9, 99]), i8("x", 2)),
        ([0.5, 1], i32("x", 2)),
        ([2], tensor("BOOL", "x", 1)),
    ],
)
def test_numbers_that_the_type_cannot_hold_are_refused(given, x):
    with pytest.raises(UsageError, match="cannot feed"):
        fed(np.array(given), op.RESHAPE(x, [-1]))


def test_an_image_may_have_another_size_than_the_file_states():
    samples = fed(np.ones((2, 16, 12, 3)), op.ABS(f32("x", 1, 9, 9, 3)))
    assert [calls[None][0].shape for calls in samples] == [(1, 16, 12, 3)] * 2
