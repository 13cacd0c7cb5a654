"""Turns questions into the token ids of their prompts and choices."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from examples.questions.reading import Question

SHOTS = 5


class Encoded(NamedTuple):
    """The arguments of `record_choices`."""

    prompts: list[list[int]]
    choices: list[list[list[int]]]
    answers: list[int]


def cloze(question: Question) -> tuple[str, list[str]]:
    """The model sees no choices, and each one's own text is scored."""
    return f"Question: {question.text}\nAnswer:", [f" {choice}" for choice in question.choices]


def _with_letters(question: Question) -> str:
    if len(question.choices) > len(ascii_uppercase):
        raise ValueError(f"{question.source}: the question has more choices than there are letters")
    pairs = zip(ascii_uppercase, question.choices, strict=False)
    return "\n".join([question.text, *(f"{letter}. {text}" for letter, text in pairs), "Answer:"])


def letters(question: Question, solved: Sequence[Question]) -> tuple[str, list[str]]:
    """MMLU's form: five solved questions of the subject come first, and a letter is scored."""
    shots = [one for one in solved if one.subject == question.subject and one != question][:SHOTS]
    if len(shots) < SHOTS:
        raise ValueError(
            f"the solved questions must include {SHOTS} of the subject {question.subject!r}, "
            f"got {len(shots)}"
        )
    about = f" about {question.subject.replace('_', ' ')}" if question.subject else ""
    parts = [f"The following are multiple choice questions (with answers){about}."]
    parts += [f"{_with_letters(one)} {ascii_uppercase[one.answer]}" for one in shots]
    prompt = "\n\n".join([*parts, _with_letters(question)])
    return prompt, [f" {letter}" for letter in ascii_uppercase[: len(question.choices)]]


def encode(
    questions: Sequence[Question], tokenizer: Any, solved: Sequence[Question] | None = None
) -> Encoded:
    """In cloze form, or with `solved` questions in letter form.

    A choice is tokenized after its prompt, since alone it may get other tokens.
    """
    found = Encoded([], [], [question.answer for question in questions])
    for question in questions:
        prompt, choices = cloze(question) if solved is None else letters(question, solved)
        ids, *whole = tokenizer([prompt, *(prompt + choice for choice in choices)])["input_ids"]
        if any(one[: len(ids)] != ids for one in whole):
            raise ValueError(
                f"{question.source}: the prompt's tokens change when a choice follows. The "
                "tokenizer must not end a text with a token of its own"
            )
        found.prompts.append(ids)
        found.choices.append([one[len(ids) :] for one in whole])
    return found


def check_lengths(questions: Sequence[Question], encoded: Encoded, limit: int | None) -> None:
    """Names a question that is too long by its line, before any stage has run."""
    for question, prompt, choices in zip(questions, encoded.prompts, encoded.choices, strict=True):
        length = len(prompt) + max(map(len, choices))
        if limit is not None and length > limit:
            raise ValueError(
                f"{question.source}: the prompt and the longest choice have {length} tokens, and "
                f"the model takes at most {limit}"
            )
