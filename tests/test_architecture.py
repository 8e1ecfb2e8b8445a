"""Who may import whom."""

import ast
import importlib

import pytest
from rig import ROOT

FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "numpy", "cupy", "onnxruntime"}
BACKENDS = ["memkit_torch", "memkit_tf", "docs/examples/memkit-jax", "docs/examples/memkit-acme", "memkit/builtin"]
POSIX_ONLY = {"fcntl", "resource", "pty", "termios", "pwd", "grp"}


def imports(folder, *, top_level_only=False):
    """Each (module, name) that a folder's files import."""
    for path in (ROOT / folder).rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in tree.body if top_level_only else ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level
                yield from ((node.module, alias.name) for alias in node.names)


def packages(folder, **options):
    return {module.partition(".")[0] for module, _ in imports(folder, **options)}


def test_the_core_imports_no_framework_and_no_shipped_backend():
    assert not packages("memkit") & {*FRAMEWORKS, "memkit_torch", "memkit_tf"}


def test_the_model_imports_nothing_else_of_memkit():
    ours = {module for module, _ in imports("memkit/model") if module.startswith("memkit")}
    assert ours
    assert all(module.startswith("memkit.model") for module in ours)


@pytest.mark.parametrize("folder", BACKENDS)
def test_backends_use_only_public_names(folder):
    own = folder.replace("/", ".")
    used = [
        (module, name) for module, name in imports(folder) if module.startswith("memkit") and not module.startswith(own)
    ]
    assert used
    for module, name in used:
        assert module in ("memkit.model", "memkit.plugins")
        assert name in importlib.import_module(module).__all__
    assert not packages(folder) & FRAMEWORKS


def test_the_two_backends_mirror_each_other():
    torch, tensorflow = ({path.stem for path in (ROOT / name).glob("*.py")} for name in BACKENDS[:2])
    assert torch - {"distributed"} == tensorflow - {"internals", "trials"}


@pytest.mark.parametrize("folder", ["memkit", *BACKENDS[:2]])
def test_nothing_posix_only_is_imported_unguarded(folder):
    assert not packages(folder, top_level_only=True) & POSIX_ONLY
