"""The questions study: its reader, its prompts, and every stage on a tiny model."""

import json
from dataclasses import replace

import fastexit as fx
import pytest

from examples.questions.prompts import letters
from examples.questions.reading import Question, read_questions
from tests.models.by_hand import TINY

FIRST = {"question": "Café\u2028or tea?", "choices": ["yes", "4", "1.50"], "answer": 1}
SECOND = {"question": "Why?", "choices": ["so", "no"], "answer": 0, "subject": "plain_logic"}
EXPECTED = [
    Question("Café\u2028or tea?", ("yes", "4", "1.50"), 1, ""),
    Question("Why?", ("so", "no"), 0, "plain_logic"),
]
LINES = [json.dumps(one, ensure_ascii=False) for one in (FIRST, SECOND)]
CLEAN = "\n".join(LINES)
LABELLED = {"choices": {"text": FIRST["choices"], "label": ["1", "2", "3"]}, "answerKey": "2"}
OPTIONS = [{"text": x, "label": label} for x, label in zip(FIRST["choices"], "ABC", strict=True)]
NESTED = {"id": "7", "question": {"stem": FIRST["question"], "choices": OPTIONS}, "answerKey": "B"}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        "\r\n\r\n".join(["", *LINES, " "]).encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        CLEAN.encode("utf-16"),
        b"\n".join(line.encode("utf-8-sig") for line in LINES),
        json.dumps([FIRST, SECOND], indent=2).encode(),
        CLEAN.replace('"answer": 1', '"Answer": " b"').encode(),
        CLEAN.replace('"4", "1.50"', "4, 1.50").replace(": 0", ": 0.0").encode(),
        f"{json.dumps({'question': FIRST['question'], **LABELLED})}\n{LINES[1]}".encode(),
        f"{json.dumps(NESTED)}\n{LINES[1]}".encode(),
    ],
    ids=["clean", "dos", "mac", "utf-16", "joined", "list", "letter", "numbers", "arc", "nested"],
)
def test_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "questions.jsonl").write_bytes(content)
    assert read_questions(path) == EXPECTED


@pytest.mark.parametrize(
    "line, message",
    [
        (LINES[1][:-4], "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        ("7", "a question must be a JSON object"),
        (LINES[1].replace("Why?", "Wh\xe9?"), "not utf-8"),
        (LINES[1].replace("}", ', "answer": 1}'), "two values for 'answer'"),
        *((json.dumps(SECOND | {"answer": x}), '"answer" must') for x in (2, -1, "1", True, 0.5)),
        (json.dumps(SECOND | {"choices": ["so", " "]}), "each choice must be text"),
        (json.dumps(SECOND | {"choices": "so, no"}), '"choices" must be a list'),
        (json.dumps(SECOND | {"question": None}), '"question" must be text'),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_names_its_line(tmp_path, line, message):
    (path := tmp_path / "questions.jsonl").write_text(f"{LINES[1]}\n\n{line}\n", "latin-1")
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        read_questions(path)


def test_the_letter_form():
    asked, solved = EXPECTED[1], [replace(EXPECTED[1], text=f"{k}?", answer=1) for k in range(6)]
    prompt, choices = letters(asked, [*EXPECTED, *solved])
    parts = prompt.split("\n\n")
    assert parts[0].endswith("about plain logic.") and choices == [" A", " B"]
    assert parts[1:-1] == [f"{k}?\nA. so\nB. no\nAnswer: B" for k in range(5)]
    assert parts[-1] == "Why?\nA. so\nB. no\nAnswer:"
    with pytest.raises(ValueError, match="5 of the subject 'plain_logic', got 4"):
        letters(asked, solved[:4])


@pytest.fixture
def study(tmp_path):
    pytest.importorskip("matplotlib")
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    from examples.questions import __main__ as study

    words = [*map(str, range(50)), "A", "B", "C", "?"]
    core = Tokenizer(models.WordLevel({word: k for k, word in enumerate(words)}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path / "plain")
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "plain")
    questions = [
        {"question": f"{k} 3", "choices": ["1", "2 5", "7 7"], "answer": k % 3}
        | {"subject": ["even", "odd"][k % 2]}
        for k in [*range(50), *range(10)]
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    return study


def test_no_question_is_in_two_parts(study, tmp_path):
    def split(*options):
        given = ["model", str(tmp_path / "questions.jsonl"), *options]
        return study.split(study.make_parser().parse_args(given))

    sizes = "--test", "20", "--validation", "15"
    parts = split(*sizes, "--train", "8")
    texts = [{question.text for question in part} for part in parts.values()]
    assert [len(part) for part in parts.values()] == [20, 15, 8]
    assert len(set().union(*texts)) == sum(map(len, texts))
    assert split(*sizes) == parts | {"train": []}
    assert len(split("--train", "8")["train"]) == 8
    with pytest.raises(ValueError, match="too few questions"):
        split("--test-file", str(tmp_path / "questions.jsonl"))


@pytest.mark.parametrize("form", ["cloze", "letters"])
def test_every_stage(study, tmp_path, capsys, form):
    questions, plain = str(tmp_path / "questions.jsonl"), str(tmp_path / "plain")
    if form == "cloze":
        given = [plain, questions, "--loop", "1", "1", "--train", "8"]
    else:
        given = [str(TINY), questions, "--tokenizer", plain, "--solved", questions]
    given += ["--test", "20", "--max-rounds", "5", "--output", str(tmp_path / "run")]
    study.main(given)
    test, timing = (study.report.read(tmp_path / "run", name) for name in ("test", "timing"))
    assert len(test["round_accuracy"]) == 5 and test["oracle"] >= max(test["round_accuracy"])
    for name in ("model's depth", *study.KINDS):
        assert timing[name]["rounds"] / 20 == pytest.approx(test["rules"][name]["mean_rounds"])
    printed = capsys.readouterr().out
    assert "| gate " in printed and "\nodd " in printed and (tmp_path / "run/plots.png").exists()

    recorded = fx.Recording.load(tmp_path / "run/test.safetensors").loss
    study.main([*given, "--stages", "record"])
    assert fx.Recording.load(tmp_path / "run/test.safetensors").loss.equal(recorded)


@pytest.mark.parametrize(
    "record",
    [
        {"choices": {"text": ["w", "x", "y"], "label": ["1", "2", "3"]}, "answer": 2},
        {"choices": ["O", "A", "B"], "answer": "A"},
    ],
)
def test_an_answer_with_two_readings_is_refused(tmp_path, record):
    (path := tmp_path / "questions.jsonl").write_text(json.dumps({"question": "?", **record}))
    with pytest.raises(ValueError, match=r"line 1: .*answer"):
        read_questions(path)


def test_some_stages_refuse_the_files_of_other_settings(tmp_path):
    from examples.questions import __main__ as study

    def claim(*more):
        given = ["model", "file", "--output", str(tmp_path), *more]
        study.claim_folder(study.make_parser().parse_args(given))

    claim()
    claim("--stages", "time", "--timed", "3")
    with pytest.raises(ValueError, match="another seed"):
        claim("--stages", "test", "--seed", "1")


@pytest.mark.parametrize(
    "model, options, message",
    [
        ("plain", "", "is a llama model, which does not loop: choose the layers"),
        (TINY, "--loop 0 1", "already a looped model: leave out --loop"),
        ("plain", "--loop 1 3", "LAST <= 2, since the model has 3 layers, got 1 3"),
        ("plain", "--loop 2 1", "needs 0 <= FIRST <= LAST"),
        ("plain", "--loop 1 1 --stages test", "test needs the results of record and choose"),
        ("plain", "--loop 1 1 --train 8 --stages record", "record needs the results of finetune"),
        ("plain", "--loop 1 1", "questions.jsonl, line 61: the prompt and the longest choice have"),
    ],
)
def test_a_mistake_is_named_before_any_stage_runs(study, tmp_path, capsys, model, options, message):
    with (path := tmp_path / "questions.jsonl").open("a") as file:
        file.write("\n" + json.dumps(SECOND | {"question": "1 " * 3000}))
    given = [str(tmp_path / model), str(path), "--output", str(tmp_path / "run")]
    with pytest.raises(SystemExit, match="2"):
        study.main([*given, *options.split()])
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
