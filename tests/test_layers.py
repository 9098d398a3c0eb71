"""Dependencies point one way. docs/architecture.md explains the layers."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "python"

# Each may include only those before it.
NATIVE_LAYERS = ["reduce", "transport", "device", "collectives", "engine", "tensorflow", "bindings"]


def test_the_core_includes_only_lower_layers():
    allowed = {name: NATIVE_LAYERS[: i + 1] for i, name in enumerate(NATIVE_LAYERS)}
    allowed["cuda"] = ["reduce", "device", "cuda"]
    for path in ROOT.glob("csrc/*/*.[ch]*"):
        text, layer = path.read_text(), path.parent.name
        assert set(re.findall(r'#include "(\w+)/', text)) <= set(allowed[layer]), path
        assert layer == "bindings" or not re.search("#include <(pybind11|Python)", text), path


def imported_at_once(path):
    """An import inside a function waits for the caller to bring that framework's object."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_by_module():
    """The modules of `hvd` and `horovod` that each module of `hvd` imports."""
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in [*SOURCE.rglob("*.py"), *SOURCE.rglob("*.pyi")]
    }

    def module_of(name):
        return name if name in paths or not name else module_of(name.rpartition(".")[0])

    return {
        module: set(map(module_of, imported_at_once(path))) - {module, ""}
        for module, path in paths.items()
        if module.startswith("hvd") and path.suffix == ".py"  # a stub's imports never run
    }


def test_python_modules_form_no_cycle():
    order = list(graphlib.TopologicalSorter(imports_by_module()).static_order())
    assert order.index("hvd._requests") < order.index("hvd") < order.index("hvd.torch")


def test_only_the_layers_above_import_a_package():
    users = {
        "horovod": (),
        "hvd.bench": ("hvd.bench",),
        "hvd.launch": ("hvd.launch",),
        "hvd.train": ("hvd.train",),
        "hvd.parallel": ("hvd.parallel", "hvd.train"),
        "hvd.keras": ("hvd.keras", "hvd.tensorflow.keras"),
        "hvd.tensorflow": ("hvd.tensorflow", "hvd.keras", "hvd._keras.on_tensorflow"),
        "hvd.torch": ("hvd.torch", "hvd.parallel", "hvd.train"),
    }
    for module, imported in imports_by_module().items():
        for package, allowed in users.items():
            if any(name.startswith(package) for name in imported):
                assert module.startswith(allowed), f"{module} imports {package}"
