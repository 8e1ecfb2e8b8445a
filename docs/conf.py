from pathlib import Path

project = "memkit"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = "memkit"
exclude_patterns = ["_build", "examples"]
myst_heading_anchors = 2
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "undoc-members": True}


def formats_table():
    from memkit.diagnosis.sightings import known_formats

    rows = ["| Format | Printed by | Counts as | Sample |", "| --- | --- | --- | --- |"]
    for _, form in known_formats():
        if form.role != "signature":
            role = "symptom" if form.role == "error" and not form.facts.certain else form.role
            sample = " ".join(form.sample.replace("`", "").replace("|", "\\|").split())
            rows.append(f"| `{form.name}` | {form.versions} | {role} | `{sample[:110]}` |")
    return "\n".join(rows)


def insert_formats(app, name, source):
    """The table is made from the formats themselves, so it cannot fall behind them."""
    if Path(name).name == "formats":
        source[0] = source[0].replace("<!-- the table of formats -->", formats_table())


def setup(app):
    app.connect("source-read", insert_formats)
