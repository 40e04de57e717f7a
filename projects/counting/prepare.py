"""Write the counting task to data/counting: a tokenizer with an image processor, and pictures with questions."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers

FOLDER = Path("data/counting")
COLOURS = ("red", "green", "blue")
SIDE, CELL = 32, 8
SIZES = {"solved": 4000, "practice": 1000, "held_out": 500}
MARKS = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} : {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)


def write_tokenizer():
    words = ["unknown", "user", "assistant", ":", "How", "many", "dots", "?", *COLOURS, *"0123"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(FOLDER / "tokenizer.json"))
    edge = {"longest_edge": SIDE}
    images = {"image_processor_type": "Idefics3ImageProcessor", "size": edge, "max_image_size": edge}
    (FOLDER / "processor_config.json").write_text(json.dumps({"image_processor": images, "image_seq_len": 4}))
    (FOLDER / "tokenizer_config.json").write_text(json.dumps({"eos_token": MARKS[0], "chat_template": TEMPLATE}))


def draw(path, dots, generator):
    """Each dot lies somewhere in a cell of its own."""
    image = Image.new("RGB", (SIDE, SIDE), "gray")
    cells = [(x, y) for x in range(0, SIDE, CELL) for y in range(0, SIDE, CELL)]
    for colour, cell in zip(dots, generator.sample(cells, len(dots)), strict=True):
        x, y = (start + generator.randrange(3) for start in cell)
        ImageDraw.Draw(image).ellipse((x, y, x + 5, y + 5), colour)
    image.save(path)


def main():
    (FOLDER / "images").mkdir(parents=True, exist_ok=True)
    write_tokenizer()
    generator = random.Random(0)
    for name, size in SIZES.items():
        with (FOLDER / f"{name}.jsonl").open("w") as file:
            for index in range(size):
                dots = [colour for colour in COLOURS for _ in range(generator.randrange(4))]
                image, asked = f"images/{name}_{index}.png", generator.choice(COLOURS)
                draw(FOLDER / image, dots, generator)
                row = {"image": image, "prompt": f"How many {asked} dots?", "response": str(dots.count(asked))}
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main()
