"""Images, HDF5, large arrays and normalisation, as they reach the model."""

import tracemalloc

import h5py
import numpy as np
import pytest
from PIL import Image

from circlepass import UsageError
from circlepass.rewrite import op
from circlepass.validate import containers
from circlepass.validate.entries import shared_entries
from circlepass.validate.labels import read_labels
from circlepass.validate.samples import each_sample
from circlepass.validate.sources import read_samples
from tests.support import f32, model_of, tensor

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)


def each_fed(source, *inputs, **normalisation):
    model = model_of(*(op.RESHAPE(value, [-1]) for value in inputs))
    for _, calls, _ in each_sample(
        read_samples(source, **normalisation), shared_entries(model, model)
    ):
        yield list(calls[None].values())


def fed(source, *inputs, **normalisation):
    return list(each_fed(source, *inputs, **normalisation))


@pytest.fixture
def picture(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.PNG")
    return tmp_path


def test_an_image_is_normalised_by_channel_in_either_layout(picture):
    how, expected = {"mean": [1, 2, 3], "std": 2}, (PIXELS - np.float32([1, 2, 3])) / 2
    assert np.array_equal(fed(picture, f32("x", 1, 4, 6, 3), **how), [[expected[None]]])
    first = expected.transpose(2, 0, 1)[None]
    assert np.array_equal(fed(picture, f32("x", 1, 3, 4, 6), **how), [[first]])


def test_an_image_is_cut_about_its_centre_and_not_squeezed(picture):
    assert np.array_equal(fed(picture, tensor("UINT8", "x", 1, 4, 4, 3)), [[PIXELS[None, :, 1:5]]])


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # taken upside down
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(fed(tmp_path, f32("x", 4, 6, 3)), [[PIXELS[::-1, ::-1]]])


def test_what_cannot_be_normalised_or_fed_is_named(picture):
    with pytest.raises(UsageError, match="have 2 channels"):
        fed(picture, f32("x", 1, 4, 6, 3), mean=[1, 2])
    with pytest.raises(UsageError, match="--std not 0"):
        fed(picture, f32("x", 1, 4, 6, 3), std=0)
    with pytest.raises(UsageError, match="an image cannot feed"):
        fed(picture, f32("x", 1, 5, 5, 7))


@pytest.mark.parametrize("is_raw", [False, True])
def test_hdf5_is_read_in_the_order_of_its_numbers(tmp_path, is_raw):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(12):
            for at, array in enumerate([np.float32([[number, 1]]), np.float32([-number])]):
                file[f"value/{number}/{at}"] = array.view(np.uint8).ravel() if is_raw else array
        file["value"].attrs.update({"rawData": 1} if is_raw else {})
    found = fed(tmp_path / "a.h5", f32("a", 1, 2), f32("b", 1))
    assert [(a[0, 0], b[0]) for a, b in found] == [(n, -n) for n in range(12)]


@pytest.mark.parametrize("save", [np.save, np.savez_compressed, None])
def test_many_samples_are_never_in_memory_at_once(tmp_path, monkeypatch, save):
    monkeypatch.setattr(containers, "MAX_WHOLE_BYTES", 1 << 16)
    monkeypatch.setattr(containers, "PIECE_BYTES", 1 << 16)
    rows = np.arange(2000 * 1000, dtype=np.float32).reshape(2000, 1000)
    source = tmp_path if save else ([row[None]] for row in rows)
    if save:
        save(tmp_path / "x", rows)
    tracemalloc.start()
    firsts = [float(x[0, 0]) for (x,) in each_fed(source, f32("x", 1, 1000))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == list(rows[:, 0]) and peak < rows.nbytes / 2


def test_labels_come_as_numbers_as_text_or_one_hot(tmp_path):
    (tmp_path / "y.txt").write_bytes(b"\xef\xbb\xbf2\r\n0\r\n1\r\n")
    np.savez(tmp_path / "d.npz", x=np.ones(3), y=np.eye(3)[[2, 0, 1]])
    for source in (tmp_path / "y.txt", f"{tmp_path}/d.npz:y", [2, 0, 1]):
        assert list(read_labels(source)) == [2, 0, 1]
    with pytest.raises(UsageError, match="whole numbers"):
        read_labels([0.5])
