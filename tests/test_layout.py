"""Rules for the source as a whole."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = {name: name for name in ("client", "engine", "kernels", "perfdb", "service", "solvers")} | {
    "pytorch": "torch"
}
MODULES = {
    ".".join(("hipfind", package, *file.relative_to(ROOT / folder).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): ast.parse(file.read_text())
    for folder, package in PACKAGES.items()
    for file in (ROOT / folder).rglob("*.py")
}


def imported(tree):
    """Wherever the import stands, within a function too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imported(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_no_two_classes_share_a_name():
    classes = (node for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1] == []
