"""Finds the program in a completion."""

import re
import textwrap

# Looser than Markdown, since models also open a block after `<answer>` and close it on the last line of code.
_BLOCK = re.compile(
    r"(?<!`)(?P<fence>`{3,}+)[ \t]*+[\w+#.-]*+[ \t\r]*+\n"
    r"(?P<code>.*?)"
    r"(?:^[ \t]*+(?P=fence)`*+|(?<!`)(?P=fence)`*+(?=[ \t\r]*+(?:$|</))|\Z)",
    re.DOTALL | re.MULTILINE,
)


def last_code_block(text: str) -> str | None:
    """A block that is never closed runs to the end of the text."""
    blocks = [block["code"] for block in _BLOCK.finditer(text) if block["code"].strip()]
    return textwrap.dedent(blocks[-1].replace("\r\n", "\n")) if blocks else None
