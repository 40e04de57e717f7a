"""The same as `ppfleetx verify`, from a checkout that need not be installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from ppfleetx.cli.main import main

    sys.exit(main(["verify", *sys.argv[1:]]))
