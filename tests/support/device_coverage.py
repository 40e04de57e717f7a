"""Which lines only the stand-in reaches, and which lines that name a device no test reaches.

python -m tests.support.device_coverage [PYTEST_ARGUMENTS]
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
VARIABLE = "PPFLEETX_TEST_COVERAGE"
_NAMES_A_DEVICE = re.compile(r"cuda|gpu|xpu|nccl|is_cpu|on_cpu|accelerator|custom_device", re.IGNORECASE)


@contextlib.contextmanager
def measuring(device):
    """Ranks are killed when they have answered, so each saves its own data."""
    if VARIABLE not in os.environ:
        yield
        return
    import coverage

    data = f"{os.environ[VARIABLE]}/{device.removesuffix('-cuda')}"
    measure = coverage.Coverage(data, data_suffix=True, include=f"{ROOT}/ppfleetx/*")
    measure.start()
    try:
        yield
    finally:
        measure.stop()
        measure.save()


def report(folder):
    import coverage

    found = {}
    for device in ("cpu", "standin"):
        found[device] = coverage.Coverage(f"{folder}/{device}")
        found[device].combine(keep=True)
    only = 0
    for path in sorted(ROOT.glob("ppfleetx/**/*.py")):
        cpu, standin = (set(measure.analysis2(str(path))[3]) for measure in found.values())
        only += len(cpu - standin)
        lines = path.read_text().splitlines()
        for number in sorted(cpu & standin):
            if lines[number - 1].startswith("     ") and _NAMES_A_DEVICE.search(" ".join(lines[number - 4 : number])):
                print(f"{path.relative_to(ROOT)}:{number}: {lines[number - 1].strip()}")
    print(f"{only} statements ran on the stand-in and not on CPU. Those above ran on neither.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.environ.setdefault(VARIABLE, scratch)
        arguments = sys.argv[1:] or ["-n", "2", "--dist", "loadfile", "-m", "not exhaustive and not download"]
        status = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=ROOT).returncode
        report(folder)
    sys.exit(status)
