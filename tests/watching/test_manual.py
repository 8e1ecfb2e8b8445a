"""The pages on watching and measuring show what memkit prints."""

import pytest
from rig import ROOT, assert_shown, skip_on


@pytest.mark.torch
@pytest.mark.parametrize(
    ("page", "example"), [("inspect.md", "leak"), ("measure.md", "measure_block"), ("measure.md", "isolated_sweep")]
)
def test_an_example_prints_what_its_page_shows(simulated, page, example):
    if example == "measure_block":
        skip_on("torch", "2.4", "takes 1 MiB more, as a workspace for each product")
    path = str(ROOT / f"docs/examples/{example}.py")
    assert_shown(page, simulated(8192).run(f"import runpy; runpy.run_path({path!r}, run_name='__main__')").stdout)
