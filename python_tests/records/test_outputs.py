"""A saved file is replaced whole or not at all."""

import resource
from xml.dom import minidom

import pytest
from support.chats import chat, chat_model, letter_tokenizer

from lapa2_ext import compare, explain
from lapa2_ext.records.outputs import write_whole

CALL = chat_model(), letter_tokenizer(), chat("Be kind.", "Hi")


def compared(name="it"):
    return compare(*CALL, checks=["json"], settings={name: {}}, max_new_tokens=2)


@pytest.mark.parametrize(
    "name", ["why.html", "why.json", "why.png", "all.json", "all.csv", "all.svg"]
)
def test_a_full_disk_leaves_the_former_file(name, tmp_path):
    found = explain(*CALL, reply="a") if name.startswith("why") else compared()
    found.save(path := tmp_path / name)
    former, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            found.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], former)


def test_a_link_and_the_permissions_stay(tmp_path):
    (file := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    write_whole(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )


@pytest.mark.filterwarnings("ignore:Glyph")
def test_an_svg_holds_no_control_character(tmp_path):
    compared("\x1b[1m\uffff").save(tmp_path / "it.svg")
    assert "\ufffd[1m\ufffd" in minidom.parse(str(tmp_path / "it.svg")).toxml()
