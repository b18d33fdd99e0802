"""Runs the examples of the README and the docs as a reader would, a page at a time."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

from jagslite.cli import main
from tests.library.harness import isolate_registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|&& )(?:\S*/)?jagslite ((?:(?!&&).)*)", re.MULTILINE)
NEEDS_A_CLONE = {"course.md"}


def find_blocks(page, *languages):
    """The line on which each block's code starts, counted from 0, and the code."""
    text = page.read_text(encoding="utf-8")
    matches = (block for block in BLOCK.finditer(text) if block[1] in languages)
    return [(text.count("\n", 0, block.start(2)), block[2]) for block in matches]


def find_commands(page):
    shell = "".join(code for _, code in find_blocks(page, "sh", "bash")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in COMMAND.findall(shell)]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    isolate_registry(monkeypatch)
    matplotlib.use("agg")
    yield
    pyplot.close("all")


@pytest.mark.filterwarnings("error::jagslite.ConvergenceWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_blocks(p, "python")], ids=lambda p: p.name
)
def test_the_python_examples_run(page, tmp_path):
    program = ""
    for line, code in find_blocks(page, "python"):  # a traceback then gives the page's line numbers
        program += "\n" * (line - program.count("\n")) + code
    file = tmp_path / f"{page.stem}_examples.py"
    file.write_text(program, encoding="utf-8")
    runpy.run_path(str(file), run_name="__main__")
    if page.name in ("tutorial.md", "occupancy.md"):
        drawn = {picture.name for picture in tmp_path.glob("*.png")}
        assert drawn == set(re.findall(r"\]\(images/(.*?)\)", page.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if find_commands(p) and p.name not in NEEDS_A_CLONE],
    ids=lambda p: p.name,
)
def test_the_commands_run(page, tmp_path, capsys):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    shutil.copytree(ROOT / "models" / "road", tmp_path, dirs_exist_ok=True)
    for _, script in find_blocks(page, "text"):
        if script.startswith("model in"):
            (tmp_path / "road.cmd").write_text(script, encoding="utf-8")
    for arguments in find_commands(page):
        assert main(arguments) == 0, capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_images_refer_to_existing_files(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+://)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
