"""The manual's examples run, in the order in which each page gives them."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedweave.cli.app import app
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def fedweave(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # tests already run side by side, and worker processes start slowly
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(code, names)
            if named := re.match(r"# (\w+\.py)\n", code):
                Path(named[1]).write_text(code)
        elif language == "toml":
            Path("example.toml").write_text(code)
            fedweave("run", "example.toml")
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                has_its_data = "--data" not in arguments or Path(arguments[arguments.index("--data") + 1]).exists()
                if program == "fedweave" and has_its_data:
                    fedweave(*arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (file or page.name)).read_text("utf-8", "ignore"), re.MULTILINE
        )
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_page.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/settings_page.py"
