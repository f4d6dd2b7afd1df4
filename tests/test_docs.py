"""The manual's examples run, with a tiny model in place of the ones that they name."""

import re
import shlex

import pytest
import typer.main
from typer.testing import CliRunner

from layertap.services.cli import app
from layertap.services.scenes import draw_scenes
from tests.conftest import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
RUN = {"extraction.md": ("sh", "python"), "README.md": ("sh", "python"), "store.md": ("sh", "python")}
RUN |= {"probes.md": ("python",)}
MODEL = re.compile(r"(HuggingFaceTB|google)/[\w.-]+")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    """A comment follows a # or three spaces."""
    lines = re.sub(r"\\\n *", "", block).splitlines()
    return [shlex.split(line.split("   ")[0], comments=True)[1:] for line in lines if line.startswith("layertap ")]


@pytest.mark.parametrize("page", PAGES)
def test_every_command_shown_is_one_that_the_program_takes(page):
    for arguments in [found for _, block in blocks(page) for found in commands(block)]:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        assert command.make_context(command.name, arguments).args == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_examples_run_in_the_order_of_the_manual(tiny, tmp_path, monkeypatch):
    """Left out: what needs the demo's store, a running service, or a data set from elsewhere."""
    monkeypatch.chdir(tmp_path)
    draw_scenes(tmp_path / "photos", 32).rename("photos/captions.csv")
    (tmp_path / "more.txt").write_text("a small dog\na large cat\n")
    ran = 0
    for page, languages in RUN.items():
        names = {}
        for language, block in blocks(page):
            block = MODEL.sub(tiny("gemma4"), block).replace("holdout=500", "holdout=8")
            if language == "python" and language in languages:
                exec(block, names)
                ran += 1
            for arguments in commands(block) if language in languages and "layertap-demo" not in block else []:
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, arguments
                ran += 1
    assert ran >= 15
