"""Reads multiple-choice questions from a JSONL file.

Each line is an object with a "question", a list of "choices", an "answer" and perhaps a "subject".
The answer is an index from 0, or a letter. ARC is read too, with its labelled choices and
"answerKey", both in the hub's form and in the original one, whose "question" has a "stem".
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from string import ascii_uppercase
from typing import Any

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    answer: int
    subject: str
    source: str = field(default="", compare=False)
    """Its file and line, for error messages."""


def read_questions(path: Path) -> list[Question]:
    """A `ValueError` names the line that cannot be read."""
    questions = []
    for line, record in _records(path):
        source = f"{path}, line {line}"
        try:
            questions.append(_as_question(record, source))
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    if not questions:
        raise ValueError(f"{path} has no questions")
    return questions


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not {error.encoding}. Save it as UTF-8") from None


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record with its first line number. Records may span lines, or form one JSON list."""
    text = _read_text(path)
    text = re.sub(r"\A(\s*)\[(.*)\]\Z", r"\1\2", text.rstrip(), flags=re.DOTALL)
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_as_fields)
    line, start, end = 1, 0, 0
    while (following := _BETWEEN_RECORDS.match(text, end).end()) < len(text):
        line, start = line + text.count("\n", start, following), following
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: not a JSON object ({error})") from None
        yield line, record


def _as_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        first = fields.setdefault(name.strip().lower(), value)
        if first is not value and first != value:
            raise ValueError(f"it has two values for {name!r}")
    return fields


def _as_text(name: str, value: object) -> str:
    """A spreadsheet or a data frame turns a choice such as "4" into a number."""
    if type(value) not in (str, int, Decimal) or not str(value).strip():
        raise ValueError(f"{name} must be text that is not empty, got {value!r:.60}")
    return f"{value:f}" if type(value) is Decimal else str(value).strip()


def _as_question(record: object, source: str) -> Question:
    if not isinstance(record, dict):
        raise ValueError(f"a question must be a JSON object, got {record!r:.60}")
    question, choices, labels = record.get("question"), record.get("choices"), None
    if isinstance(question, dict) and "stem" in question:
        question, choices = question["stem"], question.get("choices", choices)
    text = _as_text('"question"', question)
    if isinstance(choices, dict) and "text" in choices:
        choices, labels = choices["text"], choices.get("label")
    elif isinstance(choices, list) and all(isinstance(x, dict) and "label" in x for x in choices):
        choices, labels = [x.get("text") for x in choices], [x["label"] for x in choices]
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError(f'"choices" must be a list of two or more, got {choices!r:.60}')
    if labels is not None and (not isinstance(labels, list) or len(labels) != len(choices)):
        raise ValueError(f'"label" must have one entry for each choice, got {labels!r:.60}')
    texts = tuple(_as_text("each choice", choice) for choice in choices)
    if labels is not None and type(record.get("answer")) in (int, Decimal):
        raise ValueError('a number as "answer" could be an index or a label: use "answerKey"')
    answer = _find_answer(record.get("answer", record.get("answerkey")), texts, labels)
    subject = record.get("subject")
    subject = "" if subject in (None, "") else _as_text('"subject"', subject)
    return Question(text, texts, answer, subject, source)


def _find_answer(given: Any, choices: tuple[str, ...], labels: list[Any] | None) -> int:
    if labels is None and type(given) in (int, Decimal) and given in range(len(choices)):
        return int(given)
    names = [str(label).strip().upper() for label in labels or ascii_uppercase[: len(choices)]]
    if names.count(name := str(given).strip().upper()) == 1:
        if labels is None and name in choices and choices.index(name) != names.index(name):
            raise ValueError(f'"answer" {name} is both a letter and another choice: give its index')
        return names.index(name)
    # A "2" in quotes could count from 0, count from 1, or be the text of a choice.
    index = "" if labels else f"a number from 0 to {len(choices) - 1} without quotes, or "
    raise ValueError(f'"answer" must be {index}one of {", ".join(names)}, got {given!r:.60}')
