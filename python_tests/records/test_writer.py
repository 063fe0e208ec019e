import csv
import json
import subprocess
import sys

import pytest

from lapa2_ext.records.results import from_table, with_input_fields
from lapa2_ext.records.writer import DIGEST, Writer

ROWS = [
    [{"prompt": prompt, "text": f'é\n"{n}",\n', "sample": n, DIGEST: "d"} for n in range(2)]
    for prompt in ("=a", "b\nb")
]
COLUMNS = [*ROWS[0][0]]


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
    with Writer(path, ["text"]) as writer:
        assert path.read_text().startswith("kept")
        writer.write([line])
        assert [json.loads(text) for text in path.read_text("utf-8").splitlines()] == [line]
        with pytest.raises(RuntimeError, match="another job is writing"):
            Writer(path, ["text"])


def test_a_table_holds_no_formula_and_gives_its_texts_back(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@A1", "\t=1", "'=1", "'tis", "-5", "a=b"]
    with Writer(tmp_path / "out.csv", ["text"]) as writer:
        writer.write({"text": text} for text in texts)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert [from_table(row)["text"] for row in rows] == texts


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.tsv"])
def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(tmp_path, name):
    path, ends = tmp_path / name, []
    with Writer(path, COLUMNS) as writer:
        for row in ROWS:
            writer.write(row)
            ends.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        with Writer(path, COLUMNS) as writer:
            done = writer.resume(ROWS)
            for row in ROWS[done:]:
                writer.write(row)
        assert (done, path.read_bytes()) == (sum(end <= size for end in ends), whole)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: b"precious", "does not begin like"),
        (lambda data: data + b"oops\n", "result 5 is damaged"),
        (
            lambda data: data.replace(b"b\\nb", b"c").replace(b"b\nb", b"c"),
            "row 2 has the prompt 'c'",
        ),
    ],
)
def test_what_is_not_this_job_is_left_alone(tmp_path, name, change, message):
    with Writer(path := tmp_path / name, COLUMNS) as writer:
        writer.write(ROWS[0] + ROWS[1])
    path.write_bytes(changed := change(path.read_bytes()))
    with Writer(path, COLUMNS) as writer, pytest.raises(ValueError, match=message):
        writer.resume(ROWS)
    assert path.read_bytes() == changed


def test_the_writer_loads_where_there_is_no_fcntl():
    """As on Windows."""
    code = "import sys; sys.modules['fcntl'] = None; import lapa2_ext.records.writer"
    subprocess.run([sys.executable, "-c", code], check=True)
