"""Compiles the CPU kernels. It needs only the standard library, so that setup.py can load it by path."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent

# Best first. Each name is both a compiler switch and, as Linux spells it, a processor flag.
_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
VARIANTS: dict[str, tuple[str, ...]] = {
    "avx512-bf16": (*_AVX512, "avx512_bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "sse2": (),
}
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
)


class BuildError(Exception):
    """The kernels cannot be compiled here."""


def file_name(variant: str) -> str:
    """The name holds a digest of the sources, so a library built from other sources is never loaded."""
    digest = hashlib.sha256(repr((_FLAGS, VARIANTS[variant])).encode())
    for source in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return f"kernels-{variant}-{digest.hexdigest()[:16]}.so"


def _compiler() -> list[str]:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise BuildError("they need Linux on x86-64")
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler was found; install g++ or set CXX")


def _run(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run ({error.strerror}); install g++ or set CXX") from error
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        raise BuildError(f"{command[0]} failed: {cause}")


def build(variant: str, folder: Path) -> Path:
    """Compile one variant into `folder`, unless it is there. If several processes do, the file is still whole."""
    target = folder / file_name(variant)
    if target.exists():
        return target
    compiler = _compiler()
    flags = [*_FLAGS, *(f"-m{feature.replace('_', '')}" for feature in VARIANTS[variant])]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".build-") as scratch:
        objects = {source: f"{scratch}/{source.stem}.o" for source in sorted(SOURCES.glob("*.cc"))}
        commands = [[*compiler, *flags, "-c", str(source), "-o", output] for source, output in objects.items()]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(_run, commands))
        _run([*compiler, "-shared", *objects.values(), "-o", f"{scratch}/kernels.so"])
        os.replace(f"{scratch}/kernels.so", target)
    return target


def supported_variants() -> list[str]:
    """Those that this processor can run, best first."""
    flags: set[str] = set()
    with contextlib.suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text().split("\n\n")[0].split())
    return [name for name, features in VARIANTS.items() if flags >= set(features)]


def install(folder: Path, *, portable: bool) -> None:
    """Build for this processor, or if `portable` for all with AVX2 too. A failure costs speed, not the install."""
    others = [name for name, features in VARIANTS.items() if features and portable]
    for variant in dict.fromkeys([supported_variants()[0], *others]):
        try:
            build(variant, folder)
        except BuildError as error:
            print(f"warning: ppfleetx's {variant} CPU kernels were not built: {error}.", file=sys.stderr)
