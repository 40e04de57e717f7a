"""From a config to the module that it names."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import paddle

from ppfleetx.config import resolve
from ppfleetx.config.modules import MODULES, load_module
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.performance import advising_on_memory
from ppfleetx.core.weights import fill_on_first_use
from ppfleetx.distributed import startup
from ppfleetx.distributed.rng import seed_streams
from ppfleetx.errors import ConfigError, ModuleError


def build_module(config: Mapping[str, Any]) -> BasicModule:
    """Build `Model.module` with the whole config. A built-in gets its weights from its engine, or on first use."""
    resolved = resolve(config)
    name = resolved.Model.get("module")
    if name is None:
        raise ConfigError(f"Model.module is not set. Name one of {', '.join(MODULES)}, or path/file.py:Class.")
    startup.start(resolved)
    factory = load_module(name)
    seed_streams(resolved.Global.seed, "build")
    laziness = paddle.LazyGuard() if getattr(factory, "lazy_init", False) else contextlib.nullcontext()
    with advising_on_memory(resolved, building=True), laziness:
        module = factory(resolved) if callable(factory) else factory
    if not isinstance(module, BasicModule):
        raise ModuleError(
            f"Model.module: {name} gave a {type(module).__name__}. Derive it from ppfleetx.core.BasicModule."
        )
    module.__dict__["_engines_pretrained"] = resolved.Model.get("pretrained")
    if module.lazy_init:
        fill_on_first_use(module, resolved.Global.seed)
    return module
