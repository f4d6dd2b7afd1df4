"""Which folder may import what."""

import ast
import inspect
from dataclasses import is_dataclass
from importlib import import_module
from importlib.util import resolve_name

import pytest

from tests.conftest import ROOT

FORBIDDEN = {
    "store": ["layertap.extractor", "layertap.probes", "layertap.services", "transformers", "torch", "ray"],
    "extractor": ["layertap.probes", "layertap.services"],
    "probes": ["layertap.services", "transformers"],
    "services": ["transformers"],
}


def imports(path):
    package = ".".join(["layertap", *path.parent.relative_to(ROOT).parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", FORBIDDEN)
def test_a_room_imports_only_what_it_may(room):
    found = [
        (path.name, name) for path in (ROOT / room).rglob("*.py*") if path.suffix != ".pyc" for name in imports(path)
    ]
    assert found
    assert [pair for pair in found if f"{pair[1]}.".startswith(tuple(f"{name}." for name in FORBIDDEN[room]))] == []


def test_every_package_is_in_the_wheel():
    import tomllib

    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for room in FORBIDDEN for path in (ROOT / room).rglob("*.py")}
    assert {".".join(["layertap", *folder.parts]) for folder in folders} == set(listed)


@pytest.mark.parametrize("package", ["store", "extractor", "probes", "probes.lens", "probes.verbalizer"])
def test_public_signatures_can_be_inspected(package):
    """`inspect` evaluates annotations, which fails on a name that is imported only for type checking."""
    module = import_module(f"layertap.{package}")
    public = [getattr(module, name) for name in module.__all__]
    assert [inspect.signature(each) for each in public if inspect.isfunction(each) or is_dataclass(each)]
