"""Print the share of held-out requests that each model answers with a valid call, and with exactly the right one."""

import contextlib
import json
import sys
from pathlib import Path

from ppfleetx.data import Tokenizer
from ppfleetx.generation import Generator, Sampling
from ppfleetx.models.hf.loading import load_language_model

FOLDER = Path("data/tool_calls")
TYPES = {"string": str, "integer": int}


def call_in(text):
    """The first JSON object, whatever stands around it."""
    with contextlib.suppress(ValueError):
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return {}


def is_valid(call, tools):
    """It names a tool on offer, and gives just that tool's parameters, each of its type."""
    arguments = call.get("arguments")
    given = {key: type(value) for key, value in arguments.items()} if isinstance(arguments, dict) else None
    return any(
        call.get("name") == function["name"]
        and given == {key: TYPES[one["type"]] for key, one in function["parameters"]["properties"].items()}
        for function in (tool["function"] for tool in tools)
    )


def main(*sources):
    rows = [json.loads(line) for line in (FOLDER / "held_out.jsonl").read_text().splitlines()]
    tokenizer = Tokenizer.load(FOLDER / "tokenizer")
    texts = [tokenizer.render_chat(row["messages"][:1], True, tools=row["tools"]) for row in rows]
    prompts = [tokenizer.encode(text, special_tokens=False) for text in texts]
    for source in sources:
        generator = Generator(load_language_model(source)[0], tokenizer, max_batch_size=30)
        answers = generator.generate(prompts, Sampling(max_new_tokens=48, temperature=0))
        pairs = [(call_in(answer.text), row) for answer, row in zip(answers, rows, strict=True)]
        valid = sum(is_valid(call, row["tools"]) for call, row in pairs)
        right = sum(call == row["messages"][1]["tool_calls"][0]["function"] for call, row in pairs)
        print(f"{source}: {valid} of {len(rows)} calls are valid, and {right} are right")
        print(f"  {rows[0]['messages'][0]['content']} -> {answers[0].text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
