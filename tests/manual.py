"""The manual's pages and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def fenced(language, pages=PAGES):
    texts = (page.read_text("utf-8") for page in pages)
    return [block for text in texts for block in re.findall(rf"(?s)```{language}\n(.*?)```", text)]
