"""Labelled sentences, from files of `text<TAB>label` lines."""

import codecs
import csv
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

LABELS = ("0", "1")


class Sentence(NamedTuple):
    tokens: Tensor
    label: int


class Batch(NamedTuple):
    tokens: Tensor  # [rows, length]
    is_token: Tensor  # False for padding.
    labels: Tensor  # [rows]


def read_lines(path: Path) -> list[str]:
    """A spreadsheet's "Unicode text" is UTF-16."""
    is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return path.read_text(encoding="utf-16" if is_wide else "utf-8-sig").split("\n")


def fields(line: str) -> list[str]:
    """Each line is read alone, so that a quote which never closes cannot swallow the next."""
    try:
        return next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:  # Its quotes are part of the text, as in: "Heat" is long.
        return line.split("\t")


def read_sentences(
    path: Path, tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> list[Sentence]:
    sentences = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        *cells, label = fields(line.rstrip())
        if number == 1 and label == "label":
            continue
        if not cells or label not in LABELS:
            raise ValueError(f"{path}, line {number}: expected text, a tab, then 0 or 1")
        tokens = tokenizer("\t".join(cells), verbose=False).input_ids
        if len(tokens) > max_tokens:
            raise ValueError(
                f"{path}, line {number}: {len(tokens)} tokens, but the model takes {max_tokens}"
            )
        sentences.append(Sentence(torch.tensor(tokens), int(label)))
    if not sentences:
        raise ValueError(f"{path} holds no sentences")
    return sentences


def batches(sentences: list[Sentence], rows: int) -> list[Batch]:
    """Sentences of like length share a batch, so that little of it is padding."""
    ordered = sorted(sentences, key=lambda sentence: len(sentence.tokens))
    return [padded(ordered[first : first + rows]) for first in range(0, len(ordered), rows)]


def padded(sentences: list[Sentence]) -> Batch:
    tokens, labels = zip(*sentences, strict=True)
    is_token = [torch.ones_like(row, dtype=torch.bool) for row in tokens]
    return Batch(pad_sequence(tokens, True), pad_sequence(is_token, True), torch.tensor(labels))
