"""Write the sorting task to data/sort: a tokenizer, a few solved examples, practice prompts and held-out ones."""

import itertools
import json
import random
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path("data/sort")
END = "<|endoftext|>"
SOLVED, HELD_OUT = 20, 500


def write_rows(name, rows):
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate([*"0123456789=", END])}, END))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(FOLDER / "tokenizer.json"))

    questions = ["".join(digits) for digits in itertools.product("0123456789", repeat=4)]
    random.Random(0).shuffle(questions)
    held_out, practice = questions[:HELD_OUT], questions[HELD_OUT:]
    write_rows(
        "solved.jsonl", ({"prompt": f"{text}=", "response": "".join(sorted(text))} for text in practice[:SOLVED])
    )
    write_rows("practice.jsonl", ({"prompt": f"{text}="} for text in practice))
    write_rows("held_out.jsonl", ({"prompt": f"{text}="} for text in held_out))


if __name__ == "__main__":
    main()
