"""`time_policy` on a clock that only the steps move."""

import fastexit as fx
import pytest
import torch
from fastexit.runtime import timing

from tests.runtime.toy import countdown

POLICY = fx.policies.EntropyBelow(1)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    return now


def test_figures(clock):
    def step(state, round_index):
        clock[0] += len(state)
        return countdown(state, round_index)

    def fixed_step(state, round_index):
        clock[0] += len(state) / 2
        return state

    exits = torch.tensor([0, 0, 1, 3, 1])
    result = fx.time_policy(step, exits, POLICY, 4, batch_size=2)
    assert (result.seconds, result.fixed_seconds, result.mean_rounds) == (10, 20, 2)
    assert result.speed_up == result.ideal_speed_up == 2
    assert "Speed-up 2.00x, ideal 2.00x" in str(result)
    result = fx.time_policy(step, exits, POLICY, 4, fixed_step=fixed_step, fixed_rounds=3)
    assert (result.speed_up, result.ideal_speed_up, result.batch_size) == (0.75, 1.5, 5)


def test_a_step_that_works_in_place_meets_the_same_input_each_time(device):
    def step(state, round_index):
        return state.sub_(1), fx.Signals(entropy=state)

    state = torch.tensor([3.0, 1.0], device=device)
    assert fx.time_policy(step, state, POLICY, 4).mean_rounds == 2
    assert state.tolist() == [3, 1]


def test_nothing_to_time():
    with pytest.raises(ValueError, match="at least one row"):
        fx.time_policy(countdown, torch.ones(0), POLICY, 4)
