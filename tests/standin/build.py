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
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = Path(__file__).resolve().parent / "plugin"
CACHE = ROOT / "build" / "standin"
LIBRARY = "libstandin.so"
_FLAGS = ("-std=c++17", "-O1", "-Wall", "-fPIC", "-shared", "-fno-access-control", "-DPADDLE_WITH_CUSTOM_DEVICE")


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


def _compile(target):
    paddle = _paddle_folder()
    command = [*_compiler(), *_FLAGS, f"-isystem{paddle}/include", f"-isystem{paddle}/include/third_party"]
    command += ["-xc++", "-", f"-L{paddle}/libs", "-l:libphi_core.so", "-l:libcommon.so", "-pthread", "-Wl,-z,defs"]
    # Reading the headers takes most of the time, so all files are compiled as one.
    unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cc")))
    result = subprocess.run([*command, "-o", target], input=unit, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"the stand-in does not compile against {paddle}:\n{result.stderr[-4000:]}")
    sys.stderr.write(result.stderr)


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
                    _compile(f"{work}/{LIBRARY}")
                    os.replace(f"{work}/{LIBRARY}", folder / LIBRARY)
    return folder
