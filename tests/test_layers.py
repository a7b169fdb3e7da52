"""Imports run one way, and a storage's layout is known only to its own files."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import adam_jax

PACKAGE = Path(adam_jax.__file__).parent
# A layer imports only from itself and from those before it.
LAYERS = [
    *("_numerics", "_base", "_storage", "_weights", "_leaf", "_backends", "_streams"),
    *("_engine", "_rules", "_wrappers", "_tools", "half_life", "extend", "__init__"),
    *("lab", "linen", "nnx"),
]
MODULES = {
    ".".join(("adam_jax", *path.relative_to(PACKAGE).with_suffix("").parts)): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """Returns the package's modules that this one imports to run."""
    found, pending = set(), [ast.parse(MODULES[module].read_text(encoding="utf-8"))]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            for name in node.names:
                options = f"{node.module}.{name.name}", node.module
                options = [x + end for x in options for end in ("", ".__init__")]
                found |= {next((x for x in options if x in MODULES), None)}
        elif isinstance(node, ast.Import):
            found |= {x.name + end for x in node.names for end in ("", ".__init__")}
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)
    return found & MODULES.keys()


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_no_layer_imports_from_a_later_one():
    upward = [(a, b) for a in MODULES for b in imports(a) if layer(b) > layer(a)]
    assert upward == []
    assert "adam_jax._engine.build" in imports("adam_jax.extend")


def test_no_imports_go_round_in_a_circle():
    graph = graphlib.TopologicalSorter({module: imports(module) for module in MODULES})
    assert set(graph.static_order()) == MODULES.keys()


def test_the_laboratory_uses_public_names_only():
    used = {b for a in MODULES if a.startswith("adam_jax.lab.") for b in imports(a)}
    assert [name for name in used if re.match(r"adam_jax\._[a-z]", name)] == []


@pytest.mark.parametrize("word", ["codes_v1", "mu_scale", "nu_scale", "Packed("])
def test_only_packed_storage_knows_its_layout(word):
    knowing = {name for name, path in MODULES.items() if word in path.read_text(encoding="utf-8")}
    assert knowing and all(name.startswith("adam_jax._storage.packed.") for name in knowing)
