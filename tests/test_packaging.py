"""What a stranger gets from a wheel or from the repository, in an empty environment outside the checkout."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import gpusim
import pytest
from packaging.requirements import Requirement
from rig import ROOT

pytestmark = pytest.mark.packaging

SAMPLE = ROOT / "docs/examples/torch-oom.log"


def run(*command, cwd):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def link_distribution(name, site, done):
    """Bring in an installed framework and what it needs. Installing it again would take gigabytes."""
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.name not in done and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            done.add(requirement.name)
            link_distribution(requirement.name, site, done)


@pytest.fixture(scope="module", params=["wheel", "git"])
def python(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stranger")
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
        (source,) = folder.glob("memkit_ml-*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create(folder / "env")
    run(sys.executable, "-m", "pip", "--python", folder / "env/bin/python", "install", source, cwd=folder)
    return folder / "env/bin/python"


@pytest.mark.parametrize(
    "only", [None, *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("torch", "tensorflow"))]
)
def test_it_diagnoses_with_no_framework_or_one(python, only, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if only:
        link_distribution(only, tmp_path, set())
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    memkit, outside = python.with_name("memkit"), python.parents[2]
    assert json.loads(run(memkit, "diagnose", "--json", SAMPLE, cwd=outside))["cause"] == "other_process"
    listed = map(json.loads, run(memkit, "backends", "--json", cwd=outside).splitlines())
    assert {one["name"] for one in listed if one["framework_version"]} - {"numpy"} == {only} - {None}
    if only:
        program = f"import memkit, {only}\nmemkit.limit(0.5)\ntry: {only}.ones([1 << 20, 1 << 25])\n"
        program += "except Exception as error: print(memkit.diagnose(error).failure.framework)"
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert run(python, "-c", program, cwd=outside).strip() == only


@pytest.mark.torch
@pytest.mark.skipif(bool(gpusim.unavailable()), reason=str(gpusim.unavailable()))
def test_it_builds_the_simulator_and_estimates_with_only_pytorch(python, tmp_path, monkeypatch):
    link_distribution("torch", tmp_path, set())
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(python.parents[2] / "cache"))
    monkeypatch.delenv("GPUSIM_LIBRARY", raising=False)
    job = shutil.copy(ROOT / "docs/examples/estimate_job.py", python.parents[2])
    answer = run(python.with_name("memkit"), "estimate", "--gpu", "A100-40GB", "--", python, job, cwd=python.parents[2])
    assert answer.startswith("Fits on A100-40GB")


def test_the_types_ship_and_a_sample_program_passes_strict_mypy(python, tmp_path):
    site = Path(run(python, "-c", "import memkit; print(memkit.__path__[0])", cwd=tmp_path).strip())
    assert (site / "py.typed").exists()
    assert (site / "render/report.html").exists()
    shutil.copy(ROOT / "docs/examples/typed_usage.py", tmp_path)
    assert "Success" in run(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed_usage.py", cwd=tmp_path
    )
