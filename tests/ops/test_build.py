"""`build_info`, and the reference standing in where there is no kernel."""

import runpy
from contextlib import nullcontext

import fastexit as fx
import pytest
import torch
from fastexit import _native
from fastexit.ops import launch, registry


def test_build_info_names_the_instruction_set_in_use(capsys):
    runpy.run_module("fastexit", run_name="__main__")
    assert f"CPU: {_native.instruction_set()} (of baseline" in capsys.readouterr().out
    assert fx.build_info().instruction_set in fx.build_info().instruction_sets


def test_a_card_that_the_build_does_not_fit_gets_one_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(_native, "cuda_problem", lambda _: "no kernel image")
    with pytest.warns(RuntimeWarning, match="cuda:99: no kernel image.*CUDAARCHS=86") as warned:
        assert [launch.cuda_kernels_run_on(99) for _ in range(2)] == [False, False]
    assert len(warned) == 1


def test_without_a_kernel_the_reference_serves(monkeypatch):
    monkeypatch.setattr(registry, "has_kernels", lambda _: False)
    z, before = torch.zeros(3, requires_grad=True), _native.launches()
    fx.halt(logits=z).expected_rounds.backward()
    assert (z.grad.tolist(), _native.launches()) == ([-0.375, -0.125, 0], before)
