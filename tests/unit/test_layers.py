"""Dependencies point one way: every import and include, against docs/architecture.md's table."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON, NATIVE = ROOT / "python", ROOT / "csrc"
PAGE = (ROOT / "docs/architecture.md").read_text()


def path_of(name):
    return (ROOT if name.startswith("csrc/") else PYTHON) / name


def listed_layers():
    """The table's folders and lone modules, lowest first."""
    table = PAGE.split("## Layers")[1].split("\n## ")[0]
    layers = []
    for row in re.findall(r"^\| (`.*?) \|(.*?)\|", table, re.MULTILINE):
        names, parts = (re.findall(r"`(.*?)`", cell) for cell in row)
        layers += [*(path_of(names[0]) / part for part in parts), *map(path_of, names)]
    return layers


LAYERS = listed_layers()
SOURCES = {
    NATIVE: sorted(path for path in NATIVE.rglob("*") if path.suffix in (".h", ".cpp", ".cu")),
    PYTHON: sorted(PYTHON.rglob("*.py")),
}


def layer_of(file):
    if file.is_relative_to(PYTHON / "horovod"):
        return PYTHON / "horovod"
    return file if file in LAYERS else file.parent


@functools.cache
def file_of(module):
    base = PYTHON.joinpath(*module.split("."))
    files = base / "__init__.py", base.with_suffix(".py"), base.with_suffix(".pyi")
    return next((file for file in files if file.exists()), None)


@functools.cache
def nodes_in(file):
    return list(ast.walk(ast.parse(file.read_text())))


def imports_in(file):
    """Each import of ours, at any depth, as a module and the name taken from it, if one is."""
    for node in nodes_in(file):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if file_of(alias.name))
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from ((node.module, alias.name) for alias in node.names if file_of(node.module))


def uses(file):
    if file.suffix != ".py":
        return {NATIVE / name for name in re.findall(r'#include "(.*)"', file.read_text())}
    return {file_of(f"{module}.{name}") or file_of(module) for module, name in imports_in(file)}


def exports(package):
    body = ast.parse((package / "__init__.py").read_text()).body
    (names,) = (n.value for n in body if isinstance(n, ast.Assign) and n.targets[0].id == "__all__")
    return ast.literal_eval(names)


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`((?:csrc|hvd)/.*?)`", PAGE)
    assert named
    assert [name for name in named if not path_of(name).exists()] == []


def test_the_table_lists_every_folder_once_and_nothing_else():
    found = {layer_of(file) for files in SOURCES.values() for file in files}
    assert sorted(LAYERS) == sorted(found | {file_of("hvd._core")})


@pytest.mark.parametrize("root", SOURCES, ids=lambda root: root.name)
def test_a_layer_uses_only_those_below_it(root):
    upward = [
        f"{file.relative_to(ROOT)} uses {used.relative_to(ROOT)}"
        for file in SOURCES[root]
        for used in uses(file)
        if LAYERS.index(layer_of(used)) > LAYERS.index(layer_of(file))
    ]
    assert not upward


@pytest.mark.parametrize("root", SOURCES, ids=lambda root: root.name)
def test_the_files_within_a_layer_form_no_cycle(root):
    files = [file for file in SOURCES[root] if not file.is_relative_to(PYTHON / "horovod")]
    graph = {file: uses(file) - {file} for file in files}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(files)


def test_a_python_folder_is_entered_through_its_init_or_its_public_modules():
    inside = []
    for file in SOURCES[PYTHON]:
        for module, name in imports_in(file):
            used = file_of(f"{module}.{name}") or file_of(module)
            layer = layer_of(used)
            is_public = "/_" not in str(used.relative_to(PYTHON)).removesuffix("/__init__.py")
            if layer in (used, layer_of(file)) or is_public or used.name == "__init__.py":
                continue
            if file_of(module) != layer / "__init__.py" or name not in exports(layer):
                inside.append(f"{file.relative_to(ROOT)} reaches into {used.relative_to(ROOT)}")
    assert not inside


def test_only_the_table_of_frameworks_loads_our_modules_by_name():
    by_name = r"""(import_module\(|sys\.modules(\.get\(|\[))f?["']hvd|["']hvd[\w.]*["'] in sys"""
    assert not [file for file in SOURCES[PYTHON] if re.search(by_name, file.read_text())]


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"#include <(pybind11|Python)", ["bindings/python"]),
        (r"#include <cuda", ["cuda"]),
        # Horovod's timeline has "MPI_" in the names of its events.
        (
            r'(?i)(?<![a-z])mpi(?!_" \+ activity)',
            ["transport/mpi", "bindings/python/transports.cpp"],
        ),
    ],
)
def test_a_library_is_named_only_in_its_own_folder(pattern, allowed):
    naming = [file for file in SOURCES[NATIVE] if re.search(pattern, file.read_text())]
    assert naming
    assert [f for f in naming if not any(f.is_relative_to(NATIVE / a) for a in allowed)] == []
