"""The ALBERT study, on a tiny random model and a few sentences."""

import csv
import shutil
from itertools import product
from pathlib import Path

import fastexit as fx
import pytest
import torch
from fastexit import policies
from transformers import AlbertConfig, AlbertModel, AutoTokenizer, BertTokenizer

from examples.albert import exits, report
from examples.albert.__main__ import KINDS, main
from examples.albert.model import Classifier, State
from examples.albert.sentences import batches, fields, read_sentences

ROOT = Path(__file__).parents[2]
ROUNDS, MAX_TOKENS = 4, 16
OPINIONS = {"dull": 0, "poor": 0, "warm": 1, "witty": 1}
OPENINGS = ("", "so", "the film is", "the film is so", "the plot of the film is so")
LINES = [f"{start} {word}\t{OPINIONS[word]}" for start, word in product(OPENINGS, OPINIONS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds both a model and its data."""
    folder = tmp_path_factory.mktemp("albert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *OPINIONS, *OPENINGS[-1].split()]
    vocabulary = {word: k for k, word in enumerate(dict.fromkeys(words))}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    torch.manual_seed(0)
    config = AlbertConfig(
        vocab_size=len(vocabulary),
        embedding_size=8,
        hidden_size=16,
        num_attention_heads=2,
        intermediate_size=32,
        num_hidden_layers=ROUNDS,
        max_position_embeddings=MAX_TOKENS,
        initializer_range=0.3,
    )
    AlbertModel(config).save_pretrained(folder)
    for split, lines in {"train": LINES, "dev": LINES[::2], "test": LINES[1::2]}.items():
        (folder / f"{split}.tsv").write_text("\n".join(lines))
    return folder


def read(folder, path):
    return read_sentences(path, AutoTokenizer.from_pretrained(folder), MAX_TOKENS)


@torch.no_grad()
def test_the_loop_is_albert(folder):
    [batch] = batches(read(folder, folder / "train.tsv"), 32)
    published = AlbertModel.from_pretrained(folder)(batch.tokens, batch.is_token.long())
    expected = State(published.last_hidden_state, batch.is_token).pooled()
    assert not batch.is_token.all()
    torch.testing.assert_close(Classifier(folder).eval()(batch)[:, -1], expected)


@pytest.mark.parametrize("kind", [policies.EntropyBelow, policies.CdfThreshold])
@pytest.mark.parametrize("rows", [1, 32])
def test_live_exits_are_the_recorded_ones(folder, kind, rows):
    model, sentences = Classifier(folder).eval(), read(folder, folder / "train.tsv")
    gate = exits.new_gate(model)
    data = exits.record(model, gate, **exits.encode(model, sentences))
    # Between two rows' own values, where rounding cannot move an exit.
    settings = fx.sweep(kind, data).thresholds
    policy = kind(settings[len(settings) // 2 :][:2].mean().item())
    index = policy.decide(data.signals)
    live = [exits.classify(model, gate, policy, batch) for batch in batches(sentences, rows)]
    answers, rounds = map(torch.cat, zip(*live, strict=True))
    assert len(rounds.unique()) > 1 and rounds.equal(index + 1)
    assert answers.equal(data.signals.answer.gather(1, index[:, None])[:, 0])


def test_the_gate_learns_to_wait_for_the_round_that_helps(folder):
    model, needed = Classifier(folder), torch.arange(40) % ROUNDS
    is_done = torch.arange(ROUNDS) >= needed[:, None]
    towards_one = (model.head.weight[1] - model.head.weight[0]).detach()
    pooled = 10 * is_done[..., None] * towards_one
    gate = exits.train_gate(model, pooled, torch.ones_like(needed))
    assert fx.threshold_exit(logits=gate(pooled), threshold=0.5).equal(needed)


def test_stages_resume_and_choose_without_the_test_sentences(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(exits, "GATE_STEPS", 10)
    options = [f"--model={folder}", f"--output={tmp_path}", "--drop=0.5"]
    main([str(folder), *options])
    assert (tmp_path / "plots.png").stat().st_size > 0
    test, timings = report.read(tmp_path, "test"), report.read(tmp_path, "timing")
    assert test[report.FULL]["rows"] == 10 and test[report.FULL]["mean_rounds"] == ROUNDS
    for name, timing in product(KINDS, timings.values()):
        for figure in "accuracy", "mean_rounds":
            assert timing[name][figure] == pytest.approx(test[name][figure])

    other = shutil.copytree(folder, tmp_path / "other")
    (other / "test.tsv").write_text("witty\t0")
    chosen = report.read(tmp_path, "dev")
    main([str(other), *options, "--stages", "choose", "test"])
    assert report.read(tmp_path, "dev") == chosen
    assert report.read(tmp_path, "test")["gate"]["rows"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
def test_a_file_from_a_spreadsheet_reads_like_a_clean_one(folder, tmp_path, quoting, encoding):
    with (path := tmp_path / "saved.tsv").open("w", encoding=encoding, newline="") as file:
        rows = [line.split("\t") for line in ["sentence\tlabel", *LINES]]
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([*rows, [], []])
    [saved], [clean] = (batches(read(folder, one), 32) for one in (path, folder / "train.tsv"))
    assert all(map(torch.equal, saved, clean))


@pytest.mark.parametrize("line", ['"""so"" dull"\t"0"', '"so" dull\t0'])
def test_quotes_in_a_sentence_are_kept(line):
    assert fields(line) == ['"so" dull', "0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("warm\t1\ndull 0", "line 2: expected text, a tab"),
        ("warm\t4", "line 1: expected text, a tab, then 0 or 1"),
        ("so " * MAX_TOKENS + "\t1", "line 1: 18 tokens, but the model takes 16"),
        ("\n", "holds no sentences"),
    ],
)
def test_bad_lines_are_named(folder, tmp_path, text, message):
    (tmp_path / "bad.tsv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(folder, tmp_path / "bad.tsv")


@pytest.mark.parametrize(("accuracy", "depth"), [(0.1 + 0.2, "1"), (0.5, "2"), (0.7, "none")])
def test_equal_depth_is_the_first_that_is_as_accurate(accuracy, depth):
    found = {"rows": 10, "accuracy": accuracy, "round_accuracy": [0.3, 0.6, 0.5]}
    assert report.equal_depth(found) == depth


def test_the_manual_shows_the_stored_results():
    stored = ROOT / "examples" / "albert" / "results"
    assert report.table(stored) in (ROOT / "docs" / "studies.md").read_text("utf-8")
