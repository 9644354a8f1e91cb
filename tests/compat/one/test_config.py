import random

import pytest

from circlepass.compat.one.config import read_config
from circlepass.errors import UsageError

PLAIN = "[onecc]\none-optimize=True\n\n[one-optimize]\ninput_path=my 100%.circle\nfuse_gelu=True\n"
ENTRIES = {"input_path": "my 100%.circle", "fuse_gelu": "True"}


@pytest.mark.parametrize(
    "stored",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.replace("=", " = ").replace("\n", " \t\n").encode(),
        PLAIN.replace("=", ": ").encode(),
        PLAIN.replace("\nfuse", "\n    fuse").encode(),
        PLAIN.replace("\n", "  # why\n; more\n").encode(),
        ("# 최적화\n" + PLAIN).encode("cp949"),
        (PLAIN + "[one-quantize]\ngranularity=channel").encode(),
    ],
)
def test_reads_files_as_people_save_them(stored):
    assert read_config(stored) == ENTRIES


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b"", "no [one-optimize] section (found: none)"),
        (b"[one-optimise]\n", "found: [one-optimise]"),
        (b"fuse_gelu=True\n", "line 1 comes before any [section]"),
        (b"[one-optimize]\nfuse_gelu\n", "line 2 is not of the form key=value"),
        (b"[one-optimize]\na=1\na=0\n", "line 3 sets a a second time"),
        (b"[one-optimize]\n[one-optimize]\n", "line 2 opens [one-optimize] a second time"),
        (PLAIN.encode("utf-16")[:-1], "save it as UTF-8"),
    ],
)
def test_names_the_file_and_the_cause(tmp_path, stored, cause):
    (path := tmp_path / "a.cfg").write_bytes(stored)
    with pytest.raises(UsageError) as error:
        read_config(path)
    assert str(error.value).startswith(str(path)) and cause in str(error.value)


def test_damage_is_read_or_refused():
    choice, outcomes = random.Random(0), set()
    for _ in range(2000):
        stored = bytearray(PLAIN.encode())
        for _ in range(3):
            stored[choice.randrange(len(stored))] = choice.choice(b"[]=:\n %#\xff")
        try:
            outcomes.add(type(read_config(bytes(stored))))
        except UsageError:
            outcomes.add(UsageError)
    assert outcomes == {dict, UsageError}
