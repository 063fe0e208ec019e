"""Runs the demo, and every example of the README and the docs in the order of its page."""

import contextlib
import io
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support.docs import PAGES, ROOT, blocks_of

ELSEWHERE = {"serving.md"}  # `make test-vllm` runs its examples


def quick(words):
    """The last value of an option counts."""
    if words[0] in ("train", "calibrate"):
        return [*words, "--steps", "2", *["--lbd-steps", "1"] * ("summarizer" in words)]
    if {"generate", "compare", "chat"} & {*words[:2]}:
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


@pytest.mark.usefixtures("smollm")  # which downloads it
def test_the_demo(tmp_path, capsys):
    """With the 135M model in the place of the 360M one."""
    small = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")).parent
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB/SmolLM2-360M-Instruct").symlink_to(small)
    with contextlib.chdir(tmp_path):
        names = runpy.run_path(ROOT / "examples/demo.py")
    assert len(re.findall(r"\d of 8 keep", capsys.readouterr().out)) == 2
    assert names["columns"][0] != names["columns"][1]
