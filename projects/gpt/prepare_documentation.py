"""Write the sources of Python's documentation as JSON Lines, a page a row."""

import argparse
import json
import random
from pathlib import Path

TEXT = Path("output/pydoc/text.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="?", default=Path("/usr/share/doc/python3.11/html/_sources"))
    pages = sorted(parser.parse_args().sources.rglob("*.rst.txt"))
    if not pages:
        parser.error("found no *.rst.txt. Install Debian's python3.11-doc, or name the folder of the sources")
    random.Random(0).shuffle(pages)  # The last ones are held out.
    TEXT.parent.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"text": page.read_text(encoding="utf-8")}) + "\n" for page in pages)
    TEXT.write_text("".join(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
