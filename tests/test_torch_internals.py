"""The package on a torch that has dropped its private names."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "fastexit"
INTERNALS = PACKAGE / "_core" / "torch_internals.py"

# torch itself needs some of these, so they are missing only while fastexit looks for them.
PROGRAM = """
import sys, torch
from functools import reduce
from types import SimpleNamespace
removed = []
for path in sys.argv[1:]:
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch)
    if hasattr(owner, name):
        removed.append((owner, name, getattr(owner, name)))
        delattr(owner, name)
assert len(removed) >= 5
import fastexit
for owner, name, value in removed:
    setattr(owner, name, value)

import pytest
from fastexit._core import torch_internals
torch_internals.torch = SimpleNamespace(**vars(torch) | {"_dynamo": SimpleNamespace()})
assert not torch_internals.dispatcher_is_idle()
assert torch_internals.empty_on_cpu is not torch._C._dynamo.guards._empty_strided_cpu
chosen = "test_allocation or another_default or inside_a_compiled_function and compact"
files = "tests/ops/test_allocation.py", "tests/ops/test_registry.py", "tests/runtime/test_loop.py"
sys.exit(pytest.main(["-q", "-k", chosen, *files]))
"""


def test_private_names_stay_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    users = [path for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == [INTERNALS]


def test_the_public_stand_ins_serve():
    names = re.findall(r'_find\("(.+?)"\)', INTERNALS.read_text("utf-8"))
    subprocess.run([sys.executable, "-c", PROGRAM, *names], cwd=ROOT, check=True)
