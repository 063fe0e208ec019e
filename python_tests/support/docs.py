"""The pages of the manual, and their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    """Each block's language and code."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())
