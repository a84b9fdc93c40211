"""The code blocks, links and headings of the README and the docs."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    place: str
    section: str
    introduction: str  # the paragraph before it
    language: str
    text: str


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    found, section, paragraph, tokens = [], "", "", _tokens(page)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "inline":
            paragraph, section = token.content, token.content if before.type == "heading_open" else section
        elif token.type == "fence":
            found.append(Block(f"{page.name}:{token.map[0] + 1}", section, paragraph, token.info, token.content))
    return found


def all_blocks(*languages):
    return [block for page in PAGES for block in blocks(page) if block.language in languages]


def links(page):
    parts = [child for token in _tokens(page) for child in token.children or ()]
    return [target for part in parts if (target := part.attrGet("href") or part.attrGet("src"))]


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def save_tutorial_files(folder, model):
    """As the tutorial says, but with another model."""
    for block in blocks(ROOT / "docs/tutorial.md"):
        if name := re.search(r"as `(.+)`:$", block.introduction):
            (folder / name[1]).write_text(block.text.replace("distilbert/distilgpt2", str(model)))


def tutorial_commands(section):
    return [block.text for block in blocks(ROOT / "docs/tutorial.md") if block.section == section]
