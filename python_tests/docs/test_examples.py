"""Runs the demo, and every example of the README and the docs in the order of its page."""

import io
import re
import runpy
import shlex
import shutil

import pytest
from support.docs import PAGES, ROOT, blocks_of

ELSEWHERE = {"serving.md", "quickstart.md"}  # their examples need a server, whose tests run them


def quick(words):
    """The last value of an option counts."""
    if words[0] in ("train", "calibrate"):
        return [*words, "--steps", "2", *["--lbd-steps", "1"] * ("summarizer" in words)]
    if {"generate", "compare", "chat", "explain"} & {*words[:2]}:
        return [*words, "--max-new-tokens", "8"]
    return words


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x.name not in ELSEWHERE], ids=lambda x: x.name
)
def test_a_page(page, stand_ins, tmp_path, lapa2, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    names = {}
    for language, code in blocks_of(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        if language == "toml":
            (tmp_path / "bot.toml").write_text(code)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[:1] == ["lapa2"] and words[1] != "serve":
                monkeypatch.setattr("sys.stdin", io.StringIO("Hello.\n"))
                exit_code, _, messages = lapa2(*quick(words[1:]))
                assert not exit_code, (line, messages)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_the_demo(capsys):
    runpy.run_path(ROOT / "examples/demo.py")
    plain, steered, required = map(int, re.findall(r"(\d) of 5 hold", capsys.readouterr().out))
    assert plain <= 1 and steered >= 4 and required == 5
