import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lapa2_ext.records import json_records, reader, source, tables
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.reader import Records

PROMPTS = Columns({"prompt": "prompt"}, ("prefix",))
CLEAN = [{"id": "007", "prompt": "Café, “nice”"}, {"id": "1.10", "prompt": 'Two\n"lines"'}]
CSV = 'id,prompt\n007,"Café, “nice”"\n1.10,"Two\n""lines"""\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in CLEAN)
FORMS = {
    "lines.jsonl": LINES,
    "lines.csv": LINES,  # what an earlier release wrote under that name
    "other case.jsonl": LINES.replace('"prompt"', '" PROMPT"'),
    "list.json": json.dumps(CLEAN),
    "indented.json": json.dumps(CLEAN, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "rows": CLEAN}, indent=1),
    "plain.csv": CSV,
    "no suffix": CSV,
    "fenced.csv": f"```csv\n{CSV}```",
    "semicolons.csv": 'sep=;\nid;prompt;;\n007;Café, “nice”;;\n;;;\n1.10;"Two\n""lines""";;\n',
    "title.csv": f"Prompt\n\n{CSV}\n,\nid,prompt\n",
    "spaces.csv": ' id , Prompt \n007, "Café, “nice”"\n1.10, "Two\n""lines"""',
    "tabs.txt": 'id\tprompt\n007\tCafé, “nice”\n1.10\t"Two\n""lines"""\n',
}


def read(folder, name, content, columns=PROMPTS, form=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record.fields for record in Records(folder / name, columns, form)]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_records(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
        for newline in ("\n", "\r\n", "\r"):
            content = FORMS[name].replace("\n", newline).encode(encoding)
            assert read(tmp_path, name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        (
            "a.txt",
            "One, two\n\n 007 \n[Verse] {x}\u2028y",
            ["One, two", " 007", "[Verse] {x}\u2028y"],
        ),
        ("a.csv", 'prompt\nOne, two; three\n"A ""b"""\n', ["One, two; three", 'A "b"']),
        ("a.tsv", 'id\tprompt\n1\t"Go," he\n2\t"and\n', ['"Go," he', '"and']),
        ("a.json", '["One", "Two"]', ["One", "Two"]),
        ("a.csv", "Our prompts\n\nprompt\nOne\nTwo", ["One", "Two"]),
        ("a.csv", "Source: shop\n# March\nprompt\nOne\n", ["One"]),
        ("a.csv", "Export, March\nid,prompt\n1,One\n", ["One"]),
        ("a.csv", "Export\n\nid, prompt\n1, One\n", ["One"]),
        ("a.csv", "prompt,prefix\nOne,Sad:\nTwo\n", ["One", "Two"]),
    ],
)
def test_texts_stay_whole(tmp_path, name, content, prompts):
    assert [row["prompt"] for row in read(tmp_path, name, content)] == prompts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Café", "cp1252"), ("Dobrý večer", "cp1250"), ("Привет", "cp1251"), ("映画は", "shift_jis")],
)
def test_an_older_encoding_is_refused_until_it_is_named(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_bytes(f"one\n{text}".encode(encoding))
    assert [x.fields["prompt"] for x in Records(path, PROMPTS, encoding=encoding)] == ["one", text]
    with pytest.raises(ValueError, match=r"line 2: .* --encoding"):
        Records(path, PROMPTS)
    with pytest.raises(ValueError, match="no encoding 'rot13'"):
        Records(path, PROMPTS, encoding="rot13")


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", "prompt\nA kind, prompt, short reply\nIt rained, so we go\n", 2),
        ("a.csv", "The movie\nA kind, prompt, short reply\nIt rained, so we go\n", 2),
        ("a.txt", "Friendly, prompt, and cheap\nThe staff, as ever, were kind\n", 1),
        ("a.csv", "prompt,prefix\nIt rained, so we left\n", 2),
        ("a.csv", 'prompt,note\nHe said "no", and left\n', 2),
        ("a.csv", "prompt,\nAll 1,000 ships\n", 2),
        ("a.csv", "prompt; note\nIt rained; we left\nThe movie\n", 2),
        ("a.csv", "prompt,note\nA ship,x\nThe mov", 3),
        ("a.csv", "prompt,note\nAll 1,000 ships\nThe movie\n", 2),
        ("a.csv", "The first\nThe second\nprompt\nThe last\n", 3),
        ("a.csv", "1,The first\nid,prompt\n2,The last\n", 2),
        ("a.tsv", 'id\tprompt\n1\t"A ""b"""\n2\t"The mov', 3),
        ("a.tsv", 'id\tprompt\n1\t"Go\n2\tand stop"\n', 2),
    ],
)
def test_a_line_with_two_readings_stops_the_job(tmp_path, name, content, line):
    with pytest.raises(ValueError, match=f"line {line}:"):
        read(tmp_path, name, content)


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(source.tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: PTH123, SIM115
    with pytest.raises(RuntimeError, match=r"a\.txt to the temporary folder .* No space"):
        read(tmp_path, "a.txt", "One")


@pytest.mark.parametrize(
    "content",
    [
        '[{"prompt": "a", "x": NaN}, {"prompt": "b"}]',
        '{\n "prompt": "a"\n}\n{\n "prompt": "b"\n}',
        '{"prompt": "a"} {"prompt": "b"}',
    ],
)
def test_json_as_other_programs_write_it(tmp_path, content):
    assert [row["prompt"] for row in read(tmp_path, "a.json", content)] == ["a", "b"]


def test_another_column_displaces_ours_and_nothing_is_lost(tmp_path):
    rows = read(
        tmp_path,
        "a.csv",
        "My Question,prompt,PREFIX,\nq,p,x,note",
        Columns({"prompt": "my_question"}, ["prefix"]),
    )
    assert rows == [{"prompt": "q", "input_prompt": "p", "prefix": "x", "column_4": "note"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\nThe movie\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}\n', "line 1: not valid JSON"),
        (
            "a.jsonl",
            '{"prompt": "a"}\n\n{"text": "a"}\n',
            "line 3: there is no 'prompt', only 'text'",
        ),
        ("a.jsonl", '{"prompt": "a"}\n7\n', "line 2: expected an object"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}', "line 1: .* noticed in line 3"),
        ("a.json", '[{"prompt": "a"}, {"text": "b"}]', "item 2: there is no 'prompt'"),
        ("a.jsonl", "\n", "holds no records"),
        ("a.csv", "id,prompt\n", "holds no records"),
        ("a.csv", "Title\nid;question\n1;a", "line 2: there is no 'prompt', only 'id', 'question'"),
        ("a", "id,question\n1,a", "line 1: there is no 'prompt'"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,One, two\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", "id,prompt\n1,a\nTotal\n", "line 3: 1 cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quoted cell does not end"),
        ("a.csv", "Prompt,PROMPT\na,b", "both 'Prompt' and 'PROMPT'"),
        ("a.csv", "id,prompt,id\na,b,c", "two columns are named 'id'"),
        ("a.txt", "A title\nid,prompt\n1,a", "line 2: this may be a table's header"),
        ("a.txt", "é\n".encode() + b"caf\xe9", "line 2: not UTF-8 text"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "compressed with gzip"),
        ("a.txt", lzma.compress(b"a"), "compressed with xz"),
        ("a.csv", bz2.compress(b"a"), "compressed with bzip2"),
        ("a.csv", "prompt,text,format_version\na,b,1\nc,d", "line 3: .* cut off"),
        ("a.tsv", 'prompt\ttext\tformat_version\na\t"b\nc', "line 2: a quoted cell does not end"),
        ("a.csv", b"PK\x03\x04....", "is a workbook"),
        ("a.txt", b"text\n\0\0", "line 2: not UTF-8 text"),
    ],
)
def test_a_broken_file_names_its_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=rf"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.txt", "a\n{}"), ("a.csv", 'prompt\n"{0}\n{0}"'), ("a.json", '[\n"{}"]')],
)
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, form):
    assert len(read(tmp_path, name, form.format("x" * 4_000_000))[-1]["prompt"]) >= 4_000_000
    for module in (source, tables, json_records):
        monkeypatch.setattr(module, "MAX_RECORD", 1000)
    with pytest.raises(ValueError, match=r"(line 2|item 1): .* limit of 1,000"):
        read(tmp_path, name, form.format("x" * (600 if name == "a.csv" else 200_000)))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", "{0}\n"),
        ("a.csv", "some words\n"),
        ("a.txt", "some words\n"),
    ],
)
def test_memory_does_not_grow_with_the_records(tmp_path, name, form):
    def peak(count):
        body = form.format('{"prompt": "' + "word " * 20 + '"}') * count
        (tmp_path / name).write_text("prompt\n" * (name == "a.csv") + body)
        tracemalloc.start()
        assert len(Records(tmp_path / name, PROMPTS)) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(20_000) < peak(2_000) + 100_000


def test_a_whole_document_has_the_same_limit(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("word\n" * 300)
    assert [x.fields for x in Records(path, PROMPTS, whole=True)] == [
        {"prompt": "\n".join(["word"] * 300)}
    ]
    monkeypatch.setattr(reader, "MAX_RECORD", 1000)
    with pytest.raises(ValueError, match="longer than the limit"):
        Records(path, PROMPTS, whole=True)


def test_a_change_to_the_file_does_not_reach_a_running_job(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    records = Records(tmp_path / "a.txt", PROMPTS)
    (tmp_path / "a.txt").write_text("other\n")
    assert [record.fields for record in records] == [{"prompt": "one"}]


TEXTS = st.text(
    st.sampled_from([*',;\t"\n {}[]\\='])
    | st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    rows=st.lists(
        st.fixed_dictionaries({"id": st.just("007"), "prompt": TEXTS, "x": TEXTS}), min_size=1
    ),
    form=st.sampled_from([",", ";", "\t", "lines", "list", "indented"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    piece=st.integers(1, 40),
)
def test_what_the_standard_library_writes_comes_back(tmp_path_factory, rows, form, encoding, piece):
    if len(form) == 1:
        writer = csv.DictWriter(file := io.StringIO(), [*rows[0]], delimiter=form)
        writer.writeheader()
        writer.writerows(rows)
        name, text = "a.csv", file.getvalue()
    elif form == "lines":
        name, text = "a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    else:
        name, text = "a.json", json.dumps(rows, indent=2 if form == "indented" else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "_PIECE", piece)
        assert read(tmp_path_factory.getbasetemp(), name, text.encode(encoding)) == rows
