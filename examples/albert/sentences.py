"""Labelled sentences, from files of `text<TAB>label` lines."""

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


def read_sentences(
    path: Path, tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> list[Sentence]:
    sentences = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        text, tab, label = line.rstrip().rpartition("\t")
        is_header = number == 1 and label == "label"
        if is_header or not line.strip():
            continue
        if not tab or label not in LABELS:
            raise ValueError(f"{path}, line {number}: expected text, a tab, then 0 or 1")
        tokens = tokenizer(text, verbose=False).input_ids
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
