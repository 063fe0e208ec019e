"""Writes python_tests/data/reports_v1, on the model and the chats of chats_v1. Its files must come
from the release 864e24c, so run it there:

PYTHONPATH=RELEASE:RELEASE/python_tests python write_reports_v1.py CHATS_V1 FOLDER
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from releases.write_v1 import lapa2

_CHATS = ["--model", "model", "--input", "chats.jsonl", "--max-new-tokens", "8"]
_GENERATE = ["generate", *_CHATS, "--samples", "2", "--seed", "1"]
_COMPARE = ["compare", *_CHATS, "--check", "words<3", "--boost", "1"]
JOBS = {"job.jsonl": _GENERATE, "job.csv": _GENERATE}
REPORTS = {
    "explain.json": ["explain", *_CHATS, "--reply", "Yes."],
    "compare.json": _COMPARE,
    "compare.jsonl": _COMPARE,
    "compare.csv": _COMPARE,
}

if __name__ == "__main__":
    source, folder = (Path(x).resolve() for x in sys.argv[1:])
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        shutil.copytree(source, work, dirs_exist_ok=True)
        for name, command in (JOBS | REPORTS).items():
            lapa2(*command, "--output", str(folder / name))
