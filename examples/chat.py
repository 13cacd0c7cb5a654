"""A chat with a transformers model whose middle layers can loop. Each turn reuses the last's cache.

python -m examples.chat                     # type your messages; an empty line ends the chat
python -m examples.chat --check "Name a colour." "And another?"

With one round it is the original model. More rounds need training before they help.
"""

import argparse
from collections.abc import Iterable, Iterator

import fastexit as fx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

MODEL, LOOPED, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", range(13, 17), 128


def typed_messages() -> Iterator[str]:
    try:
        yield from iter(lambda: input("> ").strip(), "")
    except EOFError:
        return


def chat(
    model: fx.LoopedModel, tokenizer, messages: Iterable[str], new_tokens: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Prints each answer as it comes, and yields its prompt and its tokens."""
    engine, history, request = fx.Engine(model), [], None
    for message in messages:
        history.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
        request, shown = engine.add(prompt, new_tokens, reuse=request), 0
        streamer = TextStreamer(tokenizer, skip_special_tokens=True)
        while not request.done:
            if engine.step():
                streamer.put(torch.tensor(request.tokens[shown:], dtype=torch.int64))
                shown = len(request.tokens)
        streamer.end()
        if request.error:
            raise request.error
        answer = tokenizer.decode(request.tokens, skip_special_tokens=True)
        history.append({"role": "assistant", "content": answer})
        yield prompt, request.tokens


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("messages", nargs="*", help="default: read them from the keyboard")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--check", action="store_true", help="compare with transformers' generate")
    options = parser.parse_args(arguments)
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = fx.models.loop_layers(original, LOOPED, rounds=options.rounds)
    tokenizer, messages = AutoTokenizer.from_pretrained(MODEL), options.messages or typed_messages()
    for prompt, tokens in chat(model, tokenizer, messages, options.new_tokens):
        if options.check:
            ids = torch.tensor([prompt])
            theirs = original.generate(
                ids, attention_mask=ids >= 0, max_new_tokens=options.new_tokens, do_sample=False
            )
            print(f"[transformers' own tokens: {theirs[0, len(prompt) :].tolist() == tokens}]")


if __name__ == "__main__":
    main()
