"""Write generated requests for tools to data/tool_calls, and the model's tokenizer with a template that knows tools."""

import json
import random
import sys
from pathlib import Path

from ppfleetx.data import Tokenizer

FOLDER = Path("data/tool_calls")
# Each parameter's values for training, and those that are held out.
VALUES = {
    "city": (
        ["Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Denver", "Madrid", "Seoul"],
        ["Nairobi", "Lisbon", "Hanoi", "Quito"],
    ),
    "person": (["Anna", "Ben", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana"], ["Mia", "Omar", "Priya", "Tom"]),
    "item": (
        ["milk", "rice", "soap", "apples", "coffee", "bread", "nails", "tape"],
        ["lemons", "butter", "batteries", "glue"],
    ),
    "day": (["Monday", "Tuesday", "Wednesday", "Friday", "Saturday"], ["Thursday", "Sunday"]),
    "language": (["French", "German", "Korean", "Spanish", "Hindi"], ["Italian", "Polish", "Swahili"]),
    "word": (["house", "river", "thanks", "window", "green", "winter"], ["bridge", "morning", "friend"]),
    "minutes": ([2, 5, 10, 12, 20, 25, 40, 45], [3, 15, 35, 50]),
    "count": ([2, 3, 4, 6, 8, 10], [5, 7, 9]),
}
# Each tool's parameters and ways to ask for it. The last wording is held out.
TOOLS = {
    "get_weather": (
        ["city", "day"],
        ["Weather in {city} on {day}?", "Will it rain on {day} in {city}?", "Is {city} going to be warm on {day}?"],
    ),
    "set_timer": (
        ["minutes"],
        ["Set a timer for {minutes} minutes.", "Ring in {minutes} minutes.", "Count down {minutes} minutes for me."],
    ),
    "call_contact": (["person"], ["Call {person}.", "Get {person} on the phone.", "I need to speak to {person}."]),
    "add_to_cart": (
        ["item", "count"],
        ["Buy {count} packs of {item}.", "Put {item} in my cart, {count} of them.", "We need {item}. Order {count}."],
    ),
    "translate": (
        ["word", "language"],
        ["Translate {word} into {language}.", "What is the {language} for {word}?", "Say {word} in {language}."],
    ),
    "book_table": (
        ["day", "count"],
        ["Book a table for {count} on {day}.", "{day} dinner, {count} people.", "Reserve {count} seats for {day}."],
    ),
}


def schema(name):
    kinds = {key: {"type": "integer" if isinstance(VALUES[key][0][0], int) else "string"} for key in TOOLS[name][0]}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": kinds}}}


def calling(name, arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


def request(rng, held_out=False):
    """The user's turn, the two tools on offer, and the right call."""
    name, other = rng.sample(sorted(TOOLS), 2)
    parameters, wordings = TOOLS[name]
    arguments = {key: rng.choice(VALUES[key][held_out]) for key in parameters}
    text = (wordings[-1] if held_out else rng.choice(wordings[:-1])).format(**arguments)
    return {"role": "user", "content": text}, [schema(one) for one in rng.sample([name, other], 2)], name, arguments


def chat(rng, held_out=False):
    turn, tools, name, arguments = request(rng, held_out)
    return {"messages": [turn, calling(name, arguments)], "tools": tools}


def pair(rng):
    """The rejected call has another tool's name, lacks an argument, or has a value that nobody asked for."""
    turn, tools, name, arguments = request(rng)
    other = next(tool["function"]["name"] for tool in tools if tool["function"]["name"] != name)
    key = rng.choice(sorted(arguments))
    mistakes = [
        calling(other, arguments),
        calling(name, {kept: value for kept, value in arguments.items() if kept != key}),
        calling(name, arguments | {key: rng.choice([value for value in VALUES[key][0] if value != arguments[key]])}),
    ]
    return {"prompt": [turn], "chosen": [calling(name, arguments)], "rejected": [rng.choice(mistakes)], "tools": tools}


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    (FOLDER / "tokenizer").mkdir(parents=True, exist_ok=True)
    for name, content in Tokenizer.load(model).files().items():
        (FOLDER / "tokenizer" / name).write_bytes(content)
    (FOLDER / "tokenizer/chat_template.jinja").write_bytes(Path(__file__).with_name("chat_template.jinja").read_bytes())

    rng = random.Random(0)
    files = {
        "chats": [chat(rng) for _ in range(160)],
        "pairs": [pair(rng) for _ in range(48)],
        "held_out": [chat(rng, held_out=True) for _ in range(60)],
    }
    for name, rows in files.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
