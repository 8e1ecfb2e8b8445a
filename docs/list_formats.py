"""Rewrites the table in formats.md from the installed formats: ``python docs/list_formats.py``."""

import textwrap
from pathlib import Path

from memkit.reading.matching import known_formats

PAGE = Path(__file__).with_name("formats.md")
HEADING = "| Format | Printed by | Counts as | Sample |\n| --- | --- | --- | --- |\n"


def row(form):
    role = "symptom" if form.role == "error" and not form.facts.certain else form.role
    sample = textwrap.shorten(form.sample.replace("`", "").replace("|", r"\|"), 110, placeholder=" ...")
    return f"| `{form.name}` | {form.versions} | {role} | `{sample}` |\n"


def current_page():
    introduction = PAGE.read_text("utf-8").partition(HEADING)[0]
    by_backend = sorted(known_formats(), key=lambda pair: pair[0])
    return introduction + HEADING + "".join(row(form) for _, form in by_backend if form.role != "signature")


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
