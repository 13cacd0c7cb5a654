"""The byte-level example, on a few steps."""

import re

from fastexit.models import LoopedDecoder

from examples import byte_model


def test_it_learns_saves_and_decodes(tmp_path, capsys, monkeypatch):
    for name, value in {
        "BATCH": 2,
        "WINDOW": 32,
        "HELD_OUT_BYTES": 512,
        "VALIDATION_BYTES": 1024,
        "NEW_BYTES": 8,
    }.items():
        monkeypatch.setattr(byte_model, name, value)
    byte_model.main(["--steps", "20", "--save", str(tmp_path)])
    printed, bar = capsys.readouterr()
    losses = re.search(r"nats a byte: (.*) at full depth, (.*) with it", printed).groups()
    increase = float(re.search(r"increase: (.*), limit: \+0.0100", printed)[1])
    full, early = map(float, losses)
    assert full < 4.85 and abs(early - full - increase) < 2e-4  # Knowing nothing costs 5.55.
    in_turn, overlapped, _ = re.findall(r"([\d.]+) passes a byte\n(.*)", printed)
    assert "20/20" in bar and byte_model.PROMPT in in_turn[1]
    assert overlapped[1] == in_turn[1] and float(overlapped[0]) < float(in_turn[0]) == 4
    assert LoopedDecoder.from_pretrained(tmp_path).config == byte_model.CONFIG


def test_no_held_out_paragraph_is_trained_on():
    paragraphs = byte_model.as_text(byte_model.help_text()).split("\n")
    held_out = byte_model.as_text(byte_model.held_out_text()).split("\n")[1:]
    assert len(held_out) > 20 and not set(held_out) & set(paragraphs[: -len(held_out)])
