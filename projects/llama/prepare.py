"""Write conversations in which the assistant turns a booking request into JSON."""

import argparse
import json
import random
from pathlib import Path

NAMES = ("Ada", "Boris", "Chen", "Dalia", "Emeka", "Farah", "Gustav", "Hana", "Ivan", "Jun", "Kofi", "Lena")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
REQUESTS = (
    "Book a table for {guests} on {day}, under the name {name}.",
    "This is {name}. Have you got room for {guests} people on {day}?",
    "{day}, {guests} guests, for {name} please.",
    "{name} would like to come on {day} with a party of {guests}.",
)


def conversation(booking: dict[str, object], request: str) -> str:
    messages = [
        {"role": "user", "content": request.format(**booking)},
        {"role": "assistant", "content": json.dumps(booking)},
    ]
    return json.dumps({"messages": messages}) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    bookings = [
        {"name": name, "day": day, "guests": guests} for name in NAMES for day in DAYS for guests in range(2, 9)
    ]
    rows = [conversation(booking, chance.choice(REQUESTS)) for booking in chance.sample(bookings, 112)]
    (folder / "train.jsonl").write_text("".join(rows[:96]))
    (folder / "eval.jsonl").write_text("".join(rows[96:]))
    print(f"Wrote 96 conversations for training and 16 for evaluation to {folder}")


if __name__ == "__main__":
    main()
