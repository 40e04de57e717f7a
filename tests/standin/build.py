"""Compiles the plugin against the installed Paddle, once for each version of it and of the sources."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
CACHE = SOURCES.parents[1] / "build" / "standin"
LIBRARY = "libstandin.so"
# The wrapper around Paddle's kernels reaches into its tensors and its registry, hence no access control.
_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-w", "-fno-access-control", "-DPADDLE_WITH_CUSTOM_DEVICE")


class BuildError(Exception):
    """The plugin cannot be compiled here."""


def _paddle_folder():
    found = importlib.util.find_spec("paddle")
    return Path(found.origin).parent if found and found.origin else None


def _compiler():
    command = shlex.split(os.environ.get("CXX") or "g++")
    return command if shutil.which(command[0]) else None


def _folder():
    digest = hashlib.sha256(repr(_FLAGS).encode())
    version = _paddle_folder() / "version" / "__init__.py"  # It holds the commit and the kind of build too.
    for file in [version, *sorted(SOURCES.glob("*.cc")), *sorted(SOURCES.glob("*.h"))]:
        digest.update(file.read_bytes())
    return CACHE / digest.hexdigest()[:16]


def unavailable():
    """Why there can be no stand-in here, or None. Sources that do not compile are an error, and no such reason."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the stand-in needs Linux on x86-64"
    if _paddle_folder() is None:
        return "the stand-in needs Paddle; install paddlepaddle"
    if _compiler() is None and not (_folder() / LIBRARY).exists():
        return "the stand-in needs a C++ compiler; install g++ or set CXX"
    return None


def _run(command):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise BuildError(f"the stand-in does not compile. {shlex.join(command)} says:\n{result.stderr[-4000:]}")


def _compile(work):
    paddle, compiler = _paddle_folder(), _compiler()
    flags = [*_FLAGS, f"-I{paddle}/include", f"-I{paddle}/include/third_party"]
    objects = {source: f"{work}/{source.stem}.o" for source in sorted(SOURCES.glob("*.cc"))}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_run, [[*compiler, *flags, "-c", str(source), "-o", to] for source, to in objects.items()]))
    libraries = [f"-L{paddle}/libs", "-l:libphi_core.so", "-l:libcommon.so", "-lpthread", "-Wl,-z,defs"]
    _run([*compiler, "-shared", *objects.values(), *libraries, "-o", f"{work}/{LIBRARY}"])


def build():
    """The folder that holds the plugin and nothing else. Of several processes, one builds and the others wait."""
    if reason := unavailable():
        raise BuildError(reason)
    import fcntl  # Absent on Windows, which has been refused by now.

    folder = _folder()
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / LIBRARY).exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as work:
                    _compile(work)
                    os.replace(f"{work}/{LIBRARY}", folder / LIBRARY)
    return folder
