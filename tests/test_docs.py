import re

import pytest

from scripts import make_pass_reference
from scripts.run_guides import GUIDES, steady, with_outputs
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def name(page):
    return page.relative_to(ROOT).as_posix()


def test_the_pass_reference_is_current():
    examples = make_pass_reference.examples_on_page()
    wanted = make_pass_reference.reference(examples)
    assert read(make_pass_reference.PAGE) == wanted, "run python -m scripts.make_pass_reference"


@pytest.mark.parametrize("page", GUIDES, ids=name)
def test_a_guides_commands_print_what_it_shows(page):
    assert "```console" in read(page)
    assert steady(with_outputs(page)) == steady(read(page)), "run python -m scripts.run_guides"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_scripts_exist(page):
    prose = re.sub(r"(?s)```.*?```", "", read(page))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    for script in re.findall(r"\bscripts[/.]([\w/]+)(?:\.py|\b(?!/))", read(page)):
        assert (ROOT / "scripts" / f"{script}.py").exists(), script


def test_the_architecture_names_only_code_that_exists():
    paths = re.findall(r"`([a-z_]+/[\w/.]*)`", read(ROOT / "docs" / "architecture.md"))
    assert [p for p in paths if not (ROOT / "circlepass" / p).exists() | (ROOT / p).exists()] == []


def test_the_readme_lists_every_page():
    assert [page for page in map(name, PAGES[1:]) if page not in read(PAGES[0])] == []
