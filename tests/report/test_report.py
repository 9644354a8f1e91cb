"""What the command leaves when outputs differ, and the report files."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from circlepass.formats import write_model
from circlepass.rewrite import op
from tests.support import f32, model_of
from tests.validate.subjects import dense

HOSTILE = "</td><script>document.title='run'</script><img src=x>\x1b[31m"
PASSES = ["--pass", "fuse_activation,fc_to_bmm"]
BROWSER_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
    --disable-background-networking --disable-component-update"""
PLUGIN = """
from circlepass import op, rule

@rule(lambda x: op.TANH(x))
def wrong_tanh(x):
    return op.LOGISTIC(x)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    model = model_of(op.SOFTMAX(op.TANH(op.SIN(op.RELU(dense(f32("x", 2, 8), 8))))))
    for node in model.main.nodes:
        model.main.rename(node.output, HOSTILE + node.op)
    write_model(model, tmp_path / "m.tflite")
    (tmp_path / "rules.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def files():
    return set(os.listdir()) - {"m.tflite", "rules.py", "__pycache__"}


def test_json_holds_what_the_run_did(cli, folder):
    status, out, _ = cli("m.tflite", *PASSES, "--report", "r.json")
    data = json.loads((folder / "r.json").read_text())
    assert (status, data["version"], data["output"]) == (0, 1, "m.opt.tflite")
    assert data["before"]["operators"]["RELU"] == 1 and "RELU" not in data["after"]["operators"]
    assert data["after"]["bytes"] == os.path.getsize("m.opt.tflite")
    (fused,) = data["passes"]
    labels = [box["label"] for box in fused["example"]["after"]["boxes"]]
    assert (fused["name"], labels) == ("fuse_activation", ["FULLY_CONNECTED + RELU", "input"])
    assert "fc_to_bmm" in [miss["pass"] for miss in data["near_misses"]]
    validation = data["validation"]
    assert validation["summary"] in out and validation["outputs"][0]["within_tolerance"]
    assert validation["coverage"]["checked"] == {"fuse_activation": 1}


def test_a_fault_leaves_only_the_report_and_a_model_that_shows_it(cli, folder):
    wrong = ["--plugin", "rules.py", "--pass", "wrong_tanh"]
    status, _, err = cli("m.tflite", *wrong, "--report", "r.json")
    assert status == 1 and err.count("\n") == 1 and "\x1b" not in err
    assert "--skip wrong_tanh" in err and "at TANH" in err and "m.fault.tflite" in err
    assert files() == {"r.json", "m.fault.tflite"}
    data = json.loads((folder / "r.json").read_text())
    assert (data["output"], data["validation"]["fault"]["tensor"]) == (None, HOSTILE + "TANH")
    assert cli("m.fault.tflite", *wrong, "--dry-run").status == 1
    assert files() == {"r.json", "m.fault.tflite"}
    assert cli("m.tflite", *wrong, "--skip", "wrong_tanh").status == 0


@pytest.mark.parametrize(
    "arguments",
    [["--report", "r.txt"], ["--report", "none/r.json"], ["--report", "o.json", "-o", "o.json"]],
)
def test_a_bad_report_path_stops_the_run_before_it_writes(cli, arguments):
    status, _, err = cli("m.tflite", *arguments)
    assert status == 2 and arguments[1] in err and not files()


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def assert_is_the_report(source):
    page = Page(source)
    assert "svg" in page.tags and not {"script", "img", "link"} & page.tags
    assert not {"src", "href"} & page.attributes
    for text in (HOSTILE, "Operators", "Near misses", "Error per output", "FULLY_CONNECTED + RELU"):
        assert text in page.text


def test_the_page_stands_alone_and_names_stay_text(cli, folder):
    assert cli("m.tflite", *PASSES, "--report", "r.html", "--dry-run").status == 0
    assert_is_the_report((folder / "r.html").read_text(encoding="utf-8"))


def test_the_page_lists_what_the_target_refuses(cli, folder):
    write_model(model_of(op.CUSTOM(f32("x", 3), custom_code="odd").typed(f32("", 3).type)), "c")
    assert cli("c", "--target", "micro", "--report", "r.html").status == 1
    assert "odd" in Page((folder / "r.html").read_text("utf-8")).text.split("Still refused")[1]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_in_a_browser(cli, folder):
    cli("m.tflite", *PASSES, "--report", "r.html")
    flags = BROWSER_FLAGS.split()
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # it does not start as root otherwise
    command = ["chromium", *flags, f"--user-data-dir={folder / 'profile'}"]
    done = subprocess.run(
        [*command, (folder / "r.html").as_uri()], capture_output=True, check=True, timeout=120
    )
    assert_is_the_report(done.stdout.decode())
    assert b"<title>circlepass: m.tflite</title>" in done.stdout
