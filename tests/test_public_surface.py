"""Programs and stored JSON depend on these names. A release may add to the file, and never take from it."""

import importlib
import inspect
import json

import attrs
from messages import torch_oom
from rig import TESTS

import memkit

PINNED = TESTS / "public_surface.json"


def members(value):
    if inspect.isfunction(value):
        return list(inspect.signature(value).parameters)
    if not inspect.isclass(value) or issubclass(value, BaseException):
        return []
    fields = [field.name for field in attrs.fields(value)] if attrs.has(value) else []
    return fields + sorted(name for name in vars(value) if not name.startswith(("_", "test_")) and name not in fields)


def surface():
    modules = map(importlib.import_module, ("memkit", "memkit.model", "memkit.plugins", "memkit.testing"))
    return {
        f"{module.__name__}.{name}": members(getattr(module, name)) for module in modules for name in module.__all__
    }


def test_the_public_names_are_pinned():
    assert surface() == json.loads(PINNED.read_text())


def test_the_json_keys_are_the_attribute_names():
    diagnosis = memkit.diagnose(torch_oom())
    for value in (diagnosis, diagnosis.failure, diagnosis.failure.device, diagnosis.remedies[0], memkit.usage()):
        assert list(json.loads(json.dumps(value.to_dict()))) == [field.name for field in attrs.fields(type(value))]
    assert diagnosis.to_dict()["schema"] == 1
