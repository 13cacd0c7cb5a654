"""`build_info`, and the reference standing in where there is no kernel."""

import os
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import fastexit as fx
import pytest
import torch
from fastexit import _native
from fastexit.ops import launch, registry

ROOT = Path(__file__).parents[2]


def test_build_info_names_the_instruction_set_in_use(capsys):
    runpy.run_module("fastexit", run_name="__main__")
    assert f"CPU: {_native.instruction_set()} (of baseline" in capsys.readouterr().out
    assert fx.build_info().instruction_set in fx.build_info().instruction_sets


def test_a_card_that_the_build_does_not_fit_gets_one_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(_native, "cuda_problem", lambda _: "no kernel image")
    monkeypatch.setattr(_native, "cuda_architectures", "90")
    advice = "cuda:99: no kernel image.*is 86; the build is for 90.*CUDAARCHS='90;86' pip install"
    with pytest.warns(RuntimeWarning, match=advice) as warned:
        assert [launch.cuda_kernels_run_on(99) for _ in range(2)] == [False, False]
    assert len(warned) == 1


EVERY_CARD = "75-real;80-real;90-real;100-real;120"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    "smi, asked, chosen",
    [
        ("echo 8.6", "", "86"),
        ("echo 9.0; echo 8.0; echo 9.0", "", "90;80"),
        ("echo 8.6", "80;90", "80;90"),
        ("echo 8.6; echo 15.0", "", EVERY_CARD),
        ("echo 'No devices were found'; exit 6", "", EVERY_CARD),
        ("echo '[N/A]'", "", EVERY_CARD),
        ("true", "", EVERY_CARD),
    ],
)
def test_the_build_is_for_the_visible_cards(tmp_path, smi, asked, chosen):
    for name, script in {"nvidia-smi": smi, "nvcc": r"printf 'sm_%s\n' 80 86 90 100"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    options = f"-DFASTEXIT_NVCC={tmp_path / 'nvcc'}", "-Dnvcc_version=13.0"
    command = shutil.which("cmake"), *options, "-P", ROOT / "cmake" / "CudaArchitectures.cmake"
    printed = subprocess.check_output(
        command, env=os.environ | {"PATH": str(tmp_path), "CUDAARCHS": asked}, text=True
    )
    assert f"building for CUDAARCHS={chosen}\n" in printed


def test_without_a_kernel_the_reference_serves(monkeypatch):
    monkeypatch.setattr(registry, "has_kernels", lambda _: False)
    z, before = torch.zeros(3, requires_grad=True), _native.launches()
    fx.halt(logits=z).expected_rounds.backward()
    assert (z.grad.tolist(), _native.launches()) == ([-0.375, -0.125, 0], before)


def run_python(*arguments, **environment):
    command, options = [sys.executable, *arguments], {"text": True, "capture_output": True}
    return subprocess.run(command, env=os.environ | environment, **options)


def build_wheel(folder, **environment):
    """With a compiler that is not there."""
    options = "--wheel", "--no-isolation", "--skip-dependency-check", "--outdir", folder, ROOT
    return run_python("-m", "build", *options, CXX=str(folder / "no-compiler"), **environment)


def test_a_failed_build_names_the_switch(tmp_path):
    build = build_wheel(tmp_path)
    assert build.returncode and "FASTEXIT_NATIVE=OFF" in build.stdout + build.stderr


WITHOUT_KERNELS = """
import fastexit as fx, torch
z = torch.zeros(3, 4, requires_grad=True)
fx.losses.expected_loss(z.detach(), logits=z, round_cost=1, reduction="sum").backward()
assert z.grad[0].tolist() == [-0.4375, -0.1875, -0.0625, 0]
halt = torch.compile(fx.halt, fullgraph=True, backend="aot_eager")
assert halt(logits=z, threshold=0.8).threshold_index.tolist() == [2, 2, 2]
step = lambda state, _: (state, fx.Signals(gate_logits=state))
gates, policy = torch.tensor([0.0, 9.0, -9.0]), fx.policies.CdfThreshold(0.8)
for mode in (torch.enable_grad, torch.inference_mode):
    with mode():
        (streamed,) = fx.stream_adaptive(step, [gates], policy, 4, batch_size=2)
        for run in (streamed, fx.run_adaptive(step, gates, policy, 4)):
            assert run.index.tolist() == [2, 0, 3] and run.state.equal(gates)
print(fx.build_info().native, fx.build_info())
"""


def test_a_wheel_without_kernels(tmp_path):
    build = build_wheel(tmp_path, FASTEXIT_NATIVE="OFF")
    assert not build.returncode, build.stdout + build.stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    # Without `site`, the development install cannot answer for the wheel.
    path = os.pathsep.join([str(wheel), str(Path(torch.__file__).parents[1])])
    run = run_python("-S", "-c", WITHOUT_KERNELS, PYTHONPATH=path)
    expected = f"False fastexit {fx.__version__}, without kernels (FASTEXIT_NATIVE=OFF)"
    assert run.stdout.startswith(expected), run.stderr


ADVICE = """
import fastexit as fx, torch
sizes = []
fx._native.prefer_huge_pages = lambda _, size: sizes.append(size)
for rows in (64, 2**18):
    fx.exit_mass(logits=torch.zeros(rows, 4))
print(sizes)
"""


@pytest.mark.parametrize(
    "setting, printed",
    [("", "[4194304]"), ("off", "[]"), ("2", "FASTEXIT_HUGE_PAGES must be one of 'ON', 'OFF'")],
)
def test_the_huge_page_switch(setting, printed):
    run = run_python("-c", ADVICE, FASTEXIT_HUGE_PAGES=setting)
    assert printed in (run.stdout or run.stderr)
