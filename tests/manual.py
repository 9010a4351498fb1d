"""The manual's pages, their code blocks, and the configs that they may name."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
CONFIGS = {f"{path.parent.name}/{path.stem}" for path in ROOT.glob("configs/*/*.yaml")}


def fenced(language, pages=PAGES):
    texts = (page.read_text("utf-8") for page in pages)
    return [block for text in texts for block in re.findall(rf"(?s)```{language}\n(.*?)```", text)]
