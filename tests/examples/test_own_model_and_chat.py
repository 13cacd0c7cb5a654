"""The two examples of the engine."""

import re

import pytest

from examples import chat, own_model


def test_a_model_of_ones_own_decodes_the_same_in_fewer_passes(capsys, monkeypatch):
    monkeypatch.setattr(own_model, "BATCH", 1)
    monkeypatch.setattr(own_model, "ROUNDS", 6)
    own_model.main(["--steps", "10"])
    printed = capsys.readouterr().out
    in_turn, drafted = map(int, re.findall(r"(\d+) passes", printed))
    assert in_turn == 6 * 99 > 2 * drafted and "the same bytes: True" in printed


@pytest.mark.slow
def test_a_chat_with_real_weights_gives_the_tokens_of_transformers(capsys):
    chat.main(["--check", "--new-tokens", "12", "What is the capital of France?", "And of Italy?"])
    printed = capsys.readouterr().out
    assert printed.count("[transformers' own tokens: True]") == 2
    assert "Paris" in printed and "Rome" in printed
