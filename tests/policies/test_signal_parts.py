"""Making `Signals` from the ops' results, and with fields of the user's own."""

from dataclasses import dataclass

import fastexit as fx
import pytest
import torch
from fastexit import policies as p


def test_the_ops_results_go_in_as_they_are():
    logits, state = torch.randn(2, 3, 4, 5)
    readout, change = fx.readout_signals(logits[0]), fx.state_change(state[1], state[0])
    signals = fx.Signals.of(readout, None, change, kl=state[0, :, 0], gate_probs=None)
    assert signals.entropy is readout.entropy and signals.cosine is change.cosine
    assert fx.Signals.of(signals, score=change.cosine).kl is signals.kl
    rounds = [readout, fx.readout_signals(logits[1], logits[0])]
    assert fx.Signals.stack(rounds).kl.isnan().tolist() == [[True, False]] * 4
    with pytest.raises(ValueError, match="got entropy twice"):
        fx.Signals.of(readout, entropy=readout.entropy)
    with pytest.raises(TypeError, match=r"Signals\.of\(result\)"):
        p.EntropyBelow(1).decide(readout)


def test_a_compiled_step_gathers_them():
    def step(logits):
        return fx.Signals.of(fx.readout_signals(logits), score=logits[:, 0])

    signals = torch.compile(step, fullgraph=True, backend="eager")(torch.zeros(3, 2))
    assert signals.confidence.tolist() == [0.5] * 3 and signals.score.tolist() == [0] * 3


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16], ids=str)
def test_a_score_may_start_in_the_second_round(dtype):
    def step(scores, round_index):
        return scores, fx.Signals(score=scores[:, round_index] if round_index else None)

    scores, policy = torch.tensor([[1, 1, 0, 0], [1, 0, 1, 0]], dtype=dtype), p.ScoreAtLeast(1)
    recorded = fx.Signals.stack([step(scores, k)[1] for k in range(4)])
    assert policy.decide(recorded).tolist() == [1, 2]
    assert fx.run_adaptive(step, scores, policy, 4).index.tolist() == [1, 2]
    with pytest.raises(ValueError, match="ScoreAtLeast needs score"):
        fx.run_adaptive(lambda x, _: step(x, 0), scores, policy, 4)


@dataclass(frozen=True, eq=False, kw_only=True)
class WithVotes(fx.Signals):
    votes: torch.Tensor
    source: str = "panel"


class Voted(p.Policy):
    needs = ("votes",)

    def start(self, rows, device=None):
        return ()

    def step(self, memory, signals, round_index):
        return memory, signals.votes >= 2


def test_a_subclass_keeps_its_fields_until_a_file_refuses_them(tmp_path):
    rounds = [WithVotes(votes=torch.tensor([k, 2 * k, 0]), kl=torch.ones(3)) for k in range(3)]
    signals = fx.Signals.stack(rounds)[:2].to("cpu")
    assert (type(signals), signals.source) == (WithVotes, "panel")
    assert Voted().decide(signals).tolist() == [2, 1]
    rows = fx.record(lambda _: fx.Recording(signals, torch.ones(2, 3)), range(2))
    assert fx.evaluate(Voted(), rows).mean_rounds == 2.5
    with pytest.raises(TypeError, match=r"no place for WithVotes\.votes.*score="):
        rows.save(tmp_path / "run")
    with pytest.raises(ValueError, match="every round must have the same signals"):
        fx.Signals.stack([*rounds, fx.Signals(kl=torch.ones(3))])
