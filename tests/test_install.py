"""Installs as a newcomer does: in clean environments, outside the checkout.

These download torch and compile several times, so only `make test-install` runs them.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
OLDEST_TORCH, NEWEST_TORCH = "torch==2.10.0", "torch"
CHECK = """
import fastexit as fx, torch
z = torch.zeros(100, 4, requires_grad=True)
assert (fx.halt(logits=z, threshold=0.8).threshold_index == 2).all()
fx.losses.expected_loss(z.detach(), logits=z, round_cost=1, reduction="sum").backward()
assert z.grad[0].tolist() == [-0.4375, -0.1875, -0.0625, 0]
assert sum(fx._native.launches().values()) == 3
print(fx.build_info())
"""
ENGINE = """
import sys, fastexit as fx
model, prompt = fx.models.from_pretrained(sys.argv[1]), list(b"The value of a ")
engines = fx.Engine(model), fx.Engine(model, speculate=False)
drafted, plain = (engine.add(prompt, 24) for engine in engines)
for engine in engines:
    engine.run()
assert len(plain.tokens) == 24 and drafted.tokens == plain.tokens
assert engines[0].passes < engines[1].passes and sum(fx._native.launches().values())
"""


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def code_of(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def install(folder, *requirements, **options):
    """Returns what the package says of its build, once it has run on its declared dependencies."""
    python = folder / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", folder / "venv")
    run(python, "-m", "pip", "install", *requirements, cwd=folder, **options)
    for page in ("README.md", "docs/own-model.md"):
        run(python, "-c", code_of(page), cwd=folder)
    run(python, "-c", ENGINE, ROOT / "tests" / "data" / "trained-lm", cwd=folder)
    return run(python, "-c", CHECK, cwd=folder)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # An environment with torch takes gigabytes.


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes an sdist, and the wheel from that alone, each under build isolation."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, ROOT)
    return next(dist.glob("*.whl"))


@pytest.mark.parametrize("torch", [OLDEST_TORCH, NEWEST_TORCH])
def test_one_wheel_serves_every_torch(wheel, folder, torch):
    assert ("CUDA: not built" in install(folder, torch, wheel)) == (shutil.which("nvcc") is None)
    pytest_command = folder / "venv" / "bin" / "python", "-m", "pytest"
    run(*pytest_command[:2], "pip", "install", "pytest")
    run(*pytest_command, "tests/ops/test_halt_in_torch.py", "-m", "not slow", cwd=ROOT)


def test_a_git_url_without_nvcc(folder):
    # nvcc may share a folder with the compiler, so it is hidden from CMake and not from PATH.
    nvcc_folders = {Path(path).parent for path in run("sh", "-c", "which -a nvcc || true").split()}
    nvcc_folders |= {Path("/usr/local/cuda"), Path("/usr/local/cuda/bin")}
    hidden = ";".join(map(str, nvcc_folders))
    environment = {
        **os.environ,
        "FASTEXIT_CUDA": "AUTO",
        "CMAKE_ARGS": f"-DCMAKE_IGNORE_PATH={hidden}",
    }
    torch = os.environ.get("TORCH", NEWEST_TORCH)
    assert "CUDA: not built" in install(folder, torch, f"git+{ROOT.as_uri()}", env=environment)
