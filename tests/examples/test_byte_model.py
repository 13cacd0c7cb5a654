"""The byte-level example, on a few steps."""

import re

from fastexit.models import LoopedDecoder

from examples import byte_model


def test_it_learns_saves_and_decodes(tmp_path, capsys, monkeypatch):
    for name, value in {"BATCH": 2, "WINDOW": 32, "HELD_OUT_BYTES": 512, "NEW_BYTES": 8}.items():
        monkeypatch.setattr(byte_model, name, value)
    byte_model.main(["--steps", "20", "--save", str(tmp_path)])
    printed, bar = capsys.readouterr()
    bits = re.search(r"held-out bits a byte by round: (.*)", printed)[1].split()
    assert len(bits) == 4 and max(map(float, bits)) < 7  # A model that knows nothing takes 8.
    assert "20/20" in bar and printed.count(byte_model.PROMPT) == 2
    assert LoopedDecoder.from_pretrained(tmp_path).config == byte_model.CONFIG


def test_no_held_out_paragraph_is_trained_on():
    paragraphs = byte_model.as_text(byte_model.help_text()).split("\n")
    held_out = byte_model.as_text(byte_model.held_out_text()).split("\n")[1:]
    assert len(held_out) > 20 and not set(held_out) & set(paragraphs[: -len(held_out)])
