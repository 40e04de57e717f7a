"""Build the source archive and a wheel from it, and use that wheel outside the checkout."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PRINT_RECIPES = "from ppfleetx.config.loading import recipes; print(*recipes().values(), sep='\\n')"


def python(*arguments: object, **options: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.args} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def files(folder: Path, pattern: str) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob(pattern)}


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch).resolve()
    site = folder / "site"
    python("-m", "build", "--outdir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", site, wheel)
    if missing := files(ROOT / "ppfleetx", "*.py") - files(site / "ppfleetx", "*.py"):
        sys.exit(f"The wheel lacks {sorted(map(str, missing))}.")

    installed = {**os.environ, "PYTHONPATH": str(site)}
    found = set(map(Path, python("-c", PRINT_RECIPES, cwd=folder, env=installed).splitlines()))
    if found != {site / "ppfleetx/recipes" / path for path in files(ROOT / "configs", "*.yaml")}:
        sys.exit(f"The wheel's recipes are not those of configs/: {sorted(map(str, found))}.")

    command = site / "bin/ppfleetx"
    python(command, "init", "starter", cwd=folder, env=installed)
    python(command, "train", "-c", "config.yaml", cwd=folder / "starter", env=installed)
    print(f"{wheel.name} installs, finds {len(found)} recipes and trains the starter project.")
