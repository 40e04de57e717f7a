"""Checking that a usable Paddle is installed."""

from __future__ import annotations

import importlib
import re

from ppfleetx.errors import InstallError
from ppfleetx.log import notice

OLDEST_PADDLE = (3, 2)
FIRST_UNTESTED_PADDLE = (3, 4)
_OLDEST, _UNTESTED = (".".join(map(str, release)) for release in (OLDEST_PADDLE, FIRST_UNTESTED_PADDLE))
_PIN = f">={_OLDEST},<{_UNTESTED}"
_HOW_TO_INSTALL = (
    f'Install it with `pip install "paddlepaddle{_PIN}"`. For a GPU, install "paddlepaddle-gpu{_PIN}" '
    "in its place, from the index that https://www.paddlepaddle.org.cn/en/install/quick gives for your CUDA."
)


def require_paddle(warn: bool = True) -> None:
    """Import Paddle, or say how to install it. `warn` is for a release newer than the tested ones."""
    try:
        paddle = importlib.import_module("paddle")
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "paddle":
            raise InstallError(f"PaddlePaddle is not installed. {_HOW_TO_INSTALL}") from None
        raise InstallError(f"PaddlePaddle is installed but does not load: {error}\n{_HOW_TO_INSTALL}") from error

    version = getattr(paddle, "__version__", None)
    if version is None:
        place = getattr(paddle, "__file__", None) or ", ".join(paddle.__path__)
        raise InstallError(f"`import paddle` finds {place}, which is not PaddlePaddle. {_HOW_TO_INSTALL}")
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    built_from_source = release == (0, 0)
    if release < OLDEST_PADDLE and not built_from_source:
        raise InstallError(f"PaddlePaddle {version} is too old: {_OLDEST} or later is needed. {_HOW_TO_INSTALL}")
    if warn and release >= FIRST_UNTESTED_PADDLE:
        notice(
            f"PaddlePaddle {version} is newer than any that ppfleetx has been tested with ({_PIN}). "
            "Run `ppfleetx verify` before you trust a layout, or install a tested release."
        )
    if release == (3, 2):
        protobuf = importlib.import_module("google.protobuf").__version__
        if int(protobuf.partition(".")[0]) >= 7:
            raise InstallError(
                f"PaddlePaddle {version} cannot start a job with protobuf {protobuf}. "
                'Run `pip install "protobuf<7"`, or move to PaddlePaddle 3.3.1 or later.'
            )
