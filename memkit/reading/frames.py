"""Reads the frames of a pasted traceback, in the layouts of Python, IPython, Colab and rich."""

import re

from memkit.plugins import Frame

_FRAME = re.compile(
    r"""
    (?P<file>(?<![^\s"\[])[^\s"\[]{1,300}\.py|<[\w -]{1,60}>|Cell\ In\ ?\[\d{1,7}\])
    (?:
        ",\s?line\s?\d{1,7},        # Python
        |:\d{1,7},?|,\ line\ \d{1,7},  # IPython 8 and rich
        |\]\([^)]{0,100}\)          # Colab's links
    )?
    \s?in\s(?:\w{1,80}\.(?:<locals>\.)?){0,4}(?P<function>\w{1,100}|<[\w :]{1,30}>)
    """,
    re.VERBOSE,
)
_MARKED_LINE = re.compile(r"(?:-> ?|❱ )\d{1,7}[ │]*([^\n]{1,300})")
_ERROR = re.compile(r"[\w.]{0,80}(?:Error|Exception)\b|File\b|\[Previous line")


def frames_in(text: str) -> tuple[Frame, ...]:
    """Outermost first."""
    matches = list(_FRAME.finditer(text))
    ends = [match.start() for match in matches[1:]] + [len(text)]
    return tuple(
        Frame(
            file=match["file"].replace("\\", "/"), function=match["function"], source=_source(text[match.end() : end])
        )
        for match, end in zip(matches, ends, strict=False)
    )


def _source(below: str) -> str:
    if marked := _MARKED_LINE.search(below):
        return marked[1].strip()
    line = below.partition("\n")[2].partition("\n")[0].strip()
    return "" if _ERROR.match(line) else line[:300]
