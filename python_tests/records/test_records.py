import json

import pytest

from lapa2_ext.records.reader import read_records
from lapa2_ext.records.writer import open_results, with_input_fields

TEXT = '{"prompt": "café\u2028x", "id": "007"}\n\n{"prompt": ""}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    path = tmp_path / "in.jsonl"
    path.write_text(TEXT, encoding=encoding, newline=newline)
    first, second = read_records(path, ("prompt",))
    assert first.fields == {"prompt": "café\u2028x", "id": "007"}
    assert (second.fields, second.place) == ({"prompt": ""}, f"{path}, line 3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\nThe movie\n', "line 2: not valid JSON"),
        (b'{"text": "a"}\n', "line 1: expected an object with a 'prompt' field"),
        (b'["prompt"]\n', "line 1: expected an object"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}\n', "line 2: not valid UTF-8"),
        (b"\n", "holds no records"),
    ],
)
def test_a_broken_file_names_its_line(tmp_path, content, message):
    (tmp_path / "in.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_records(tmp_path / "in.jsonl", ("prompt",))


def test_no_input_field_is_lost():
    line = with_input_fields({"text": "new"}, {"text": "old", "input_text": "older", "id": 7})
    assert line == {
        "text": "new",
        "format_version": 1,
        "input_input_text": "old",
        "input_text": "older",
        "id": 7,
    }


def test_a_result_is_one_line_and_is_on_disk_at_once(tmp_path):
    path, line = tmp_path / "out.jsonl", {"text": "é\n\u2028\x85\ud800"}
    path.write_text("kept until there is a result")
    with open_results(path) as write:
        assert path.read_text().startswith("kept")
        write(line)
        assert [json.loads(text) for text in path.read_text("utf-8").splitlines()] == [line]
