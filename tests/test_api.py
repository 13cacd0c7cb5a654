"""The public names, and what each layer may import."""

import ast
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import fastexit as fx
import pytest

from tests import signatures

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "fastexit"
LAYERS = [
    {"_native"},
    {"_core"},
    {"reference"},
    {"ops"},
    {"losses", "policies"},
    {"evaluation"},
    {"runtime"},
    {"looped"},
    {"engine"},
    {"models"},
    {"integrations"},
]
NATIVE_INCLUDES = {"api": {"api"}, "math": {"api", "math"}}
NATIVE_INCLUDES |= {name: {"api", "math", name} for name in ("cpu", "cuda")}


@pytest.mark.parametrize("name", fx.reference.__all__)
def test_the_reference_has_the_signature_of_its_op(name):
    op = getattr(fx, name, None) or getattr(fx.losses, name)
    assert signatures.parameters(getattr(fx.reference, name)) == signatures.parameters(op)


def test_the_api_reference_names_everything():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text("utf-8")))
    assert [
        path for path, _ in signatures.public_objects() if path.split(".")[-1] not in words
    ] == []


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_layers(path):
    return {name.split(".")[1] for name in imported_names(path) if name.startswith("fastexit.")}


@pytest.mark.parametrize("depth", range(1, len(LAYERS)))
def test_a_layer_imports_only_those_above_it(depth):
    for layer in LAYERS[depth]:
        files = list((PACKAGE / layer).rglob("*.py"))
        assert files
        for path in files:
            assert imported_layers(path) <= {layer}.union(*LAYERS[:depth]), path


def check_no_import_circle(package):
    """Imports inside functions count too: that is where a circle hides."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in package.rglob("*.py")
    }
    modules = {*files, "fastexit._native"}
    imports = {
        module: {
            name if name in modules else name.rpartition(".")[0] for name in imported_names(path)
        }
        for module, path in files.items()
    }
    TopologicalSorter(imports).prepare()


def test_no_import_goes_in_a_circle():
    check_no_import_circle(PACKAGE)


@pytest.mark.parametrize(
    "back",
    ["import p.layer.a", "from p.layer import a", "from p import layer", "from p.layer.a import x"],
)
def test_a_circle_inside_a_layer_is_caught(tmp_path, back):
    (layer := tmp_path / "p" / "layer").mkdir(parents=True)
    (layer / "__init__.py").write_text("from p.layer.a import x")
    (layer / "a.py").write_text("from p.layer import b")
    (layer / "b.py").write_text("import torch")
    check_no_import_circle(layer.parent)
    (layer / "b.py").write_text(f"def late():\n    {back}")
    with pytest.raises(CycleError):
        check_no_import_circle(layer.parent)


def test_no_import_is_relative():
    """The checks above would not follow one."""
    assert [
        p for p in PACKAGE.rglob("*.py") if re.search(r"^ *from \.", p.read_text("utf-8"), re.M)
    ] == []


def test_examples_use_the_public_api_alone():
    public = {path for path, _ in signatures.public_objects()} | set(signatures.MODULES)
    for path in (ROOT / "examples").rglob("*.py"):
        assert {name for name in imported_names(path) if name.startswith("fastexit")} <= public, (
            path
        )


@pytest.mark.parametrize("folder", NATIVE_INCLUDES)
def test_native_code_knows_no_torch_and_no_other_back_end(folder):
    source = "".join(path.read_text("utf-8") for path in (ROOT / "csrc" / folder).iterdir())
    assert set(re.findall(r'#include ["<](\w+)/', source)) - {"sys"} <= NATIVE_INCLUDES[folder]


def test_importing_needs_torch_alone():
    others = ["huggingface_hub", "matplotlib", "numpy", "safetensors", "tqdm", "transformers"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({others}))\n"
        "import fastexit, torch; print(fastexit.exit_mass(logits=torch.zeros(2)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "tensor([0.5000, 0.5000])\n"
