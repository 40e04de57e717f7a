"""Write Python's language reference, which ships with Python, as training text and held-out text."""

import json
from pathlib import Path
from pydoc_data.topics import topics

FOLDER = Path("output/gpt")
HELD_OUT = ("context-managers", "global", "shifting")


def main() -> None:
    held_out = "\n\n".join(topics[name] for name in HELD_OUT)
    # Some topics repeat others.
    banned = set(held_out.split("\n\n"))
    documents = ["\n\n".join(part for part in text.split("\n\n") if part not in banned) for text in topics.values()]
    FOLDER.mkdir(parents=True, exist_ok=True)
    rows = "".join(json.dumps({"text": text}) + "\n" for text in documents if text)
    (FOLDER / "train.jsonl").write_text(rows, encoding="utf-8")
    (FOLDER / "held_out.txt").write_text(held_out, encoding="utf-8")
    (FOLDER / "prompts.jsonl").write_text(json.dumps({"text": 'The "while" statement is used'}) + "\n")


if __name__ == "__main__":
    main()
