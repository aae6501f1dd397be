"""The manual's pages, and the code in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


class Line(NamedTuple):
    """One command of a shell block."""

    environment: dict[str, str]
    words: list[str]  # up to any pipe or redirection
    comment: str


def blocks(page):
    """The language and text of each."""
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def lines_of(block):
    for line in block.replace("\\\n", " ").splitlines():
        command, _, comment = line.partition("# ")
        words = shlex.split(re.split(r" [|>] ", command)[0])
        variables = {}
        while words and re.fullmatch("[A-Z_]+=.*", words[0]):
            variables.update([words.pop(0).split("=", 1)])
        if words:
            yield Line(variables, words, comment)


def commands(page):
    return [line for language, text in blocks(page) if language == "sh" for line in lines_of(text)]
