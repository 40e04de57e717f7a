"""Rollouts from vLLM or SGLang."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.core import Learner
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.distributed import topology
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import ConfigError, FleetXError, RunError
from ppfleetx.generation import Completion, Generator, Sampling, TokenScore
from ppfleetx.log import notice
from ppfleetx.models.common import lora
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.ops import precision
from ppfleetx.posttrain.rollout import transfer
from ppfleetx.posttrain.rollout.record import Rollout
from ppfleetx.posttrain.servers.api import ADAPTER_PREFIX, APIS, Api, Sample
from ppfleetx.posttrain.servers.client import Lost
from ppfleetx.posttrain.servers.command import Purpose
from ppfleetx.posttrain.servers.process import Guard
from ppfleetx.posttrain.servers.remote import remotes
from ppfleetx.posttrain.servers.replicas import Replicas, logs_folder

# Longer than a block of the prefix cache, so that keys and values of earlier weights would show.
_PROBE_PROMPT, _PROBE_ANSWER = 160, 8


def default_gap_limit(dtype: str) -> float:
    return 0.01 if dtype == "float32" else 0.3


class ServedEngine:
    """A `RolloutEngine` whose `wake`, `update_weights`, `sleep` and `check_weights` all ranks call together."""

    def __init__(self, learner: Learner, settings: RolloutKeys) -> None:
        self._learner, self._settings = learner, settings
        self._module: Any = learner.module
        if reason := self._module.model.spec.why_unconvertible():
            raise ConfigError(f"Model.rollout.engine: {settings.engine} needs Hugging Face's form. The model {reason}")
        self._sleeps = not (settings.ahead or remotes("rollout")) if settings.sleep is None else settings.sleep
        self._sends_adapter = self._can_send_adapter()
        rank = transfer.gather_adapter(learner)[0]["r"] if self._sends_adapter else None
        purpose = Purpose("rollout", settings.engine, device.is_gpu(), learner.precision.dtype, self._sleeps, rank)
        self.servers = Replicas(purpose, settings, logs_folder(learner.config))
        parent = os.path.abspath(os.path.expanduser(settings.weights_dir or logs_folder(learner.config)))
        # Only one job trains in an output_dir, so there it can clear away what a crashed machine has left.
        self._owns_parent = learner.optimizer is not None and settings.weights_dir is None
        self._prefix = f"{'train' if self._owns_parent else 'weights'}-{topology.current().world.rank}-"
        self._folder = Path(parent, self._prefix + secrets.token_hex(4))
        self._sent = -1
        self._has_just_sent = False
        self._guard: Guard | None = None
        self._probes: list[Sample] = []
        self._earlier: dict[str, tuple[Sample, np.ndarray]] = {}

    @property
    def context(self) -> int | None:
        return min((api.context for api in self.servers.apis if api.context), default=None)

    def wake(self) -> None:
        """The server's memory comes back in `update_weights`, when there are weights to put into it."""
        if device.is_gpu():
            paddle.device.empty_cache()

    def update_weights(self, weights: Iterable[tuple[str, np.ndarray]]) -> None:
        servers, version = self.servers, precision.weights_version
        is_new = not servers.apis
        # A new name each time, of which no cache on the server's side knows anything.
        changed, names = zip(
            *topology.current().world.gather((version != self._sent, secrets.token_hex(4))), strict=True
        )
        self._has_just_sent = is_new or any(changed)
        folder = None
        if is_new:
            self._open(weights)
        if self._has_just_sent and (self._sends_adapter or not (is_new and servers.are_own)):
            folder = self._folder / f"{ADAPTER_PREFIX if self._sends_adapter else 'model-'}{names[0]}"
            if self._sends_adapter:
                transfer.write_adapter(self._learner, folder if servers.leads else None)
            else:
                transfer.write_model(self._learner, weights, folder if servers.leads else None)
        self.wake()
        self._probes = all_or_none(lambda: servers.each(lambda api: self._refresh(api, folder)))
        if folder is not None:
            for api in servers.apis if self._sends_adapter else ():
                api.adapter = folder.name
            if servers.leads:
                for older in set(self._folder.iterdir()) - {folder, self._folder / "start"}:
                    shutil.rmtree(older, ignore_errors=True)
                if not self._sends_adapter:
                    (self._folder / "start" / transfer.WEIGHTS).unlink(missing_ok=True)
        self._sent = version

    def generate(self, prompts: Sequence[Sequence[int]], samplings: Sequence[Sampling]) -> list[Completion]:
        """It runs nothing on the device, so another thread may call it."""
        generator = Generator(self._module.model, self._module.tokenizer)
        return self.servers.share_out(
            lambda api, request: complete(api, generator, *request), list(zip(prompts, samplings, strict=True))
        )

    def sleep(self) -> None:
        if self._sleeps:
            all_or_none(lambda: self.servers.each(lambda api: api.sleep()))

    def check_weights(self, score: Callable[[list[Rollout]], list[np.ndarray]], limit: float) -> None:
        """Compare what each server answered after the update with `score`, the trainer's log-probabilities."""
        world = topology.current().world
        names = [api.client.name + f", of rank {world.rank}," * (world.rank > 0) for api in self.servers.apis]
        probes = [one for part in world.gather(list(zip(names, self._probes, strict=False))) for one in part]
        rollouts = {tuple(sample.token_ids): Rollout.start(self._probe_prompt()) for _, sample in probes}
        for ids, rollout in rollouts.items():
            rollout.extend(list(ids), own=True)
        scores = dict(zip(rollouts, score(list(rollouts.values())), strict=True))
        limit = max(limit, default_gap_limit(self._learner.precision.dtype))

        def compare() -> None:
            for name, sample in probes:
                ours = scores[tuple(sample.token_ids)]
                if self._earlier.get(name, (None,))[0] != sample:
                    self._earlier[name] = sample, ours
                if not (gap := np.abs(ours - sample.logprobs).mean()) <= limit:
                    fault = f"its log-probabilities for a trial text are {gap:.3g} from the trainer's"
                elif (moved := np.abs(ours - self._earlier[name][1]).mean()) > limit / 10:
                    fault = f"its answer to a trial text is as before, while the trainer's has moved by {moved:.3g}"
                else:
                    continue
                if not self._has_just_sent:  # It may have been restarted since.
                    raise Lost(fault)
                raise RunError(f"{name} does not have the weights that it was sent: {fault}. {self.advice()}")

        all_or_none(compare)

    def check_may_teach(self, url: str) -> None:
        """`url` is a teacher's, as its client has it."""
        is_shared = url in (self.servers.client(one).url for one in self._settings.urls)
        if is_shared and (self._sleeps or not self._sends_adapter):
            raise ConfigError(
                f"Model.teacher_server.url and Model.rollout.url both name {url}, so the teacher would "
                + (
                    "be asleep when it is asked. Set Model.rollout.sleep: false."
                    if self._sends_adapter
                    else "get the student's weights. Give each a server of its own."
                )
            )

    def advice(self) -> str:
        model = "serves Model.pretrained, on which the adapter goes" if self._sends_adapter else "has this architecture"
        sglang = " SGLang needs SGLANG_RETURN_ORIGINAL_LOGPROB=1." if self._settings.engine == "sglang" else ""
        return (
            f"Check that the server {model}, and that no other job uses it.{sglang} If it computes in a narrower type "
            "than the trainer, raise Model.rollout.max_logprob_gap."
        )

    def close(self) -> None:
        """End the job's own servers, and leave a running one awake. It exchanges nothing with other ranks."""
        if self._guard is not None and not self.servers.are_own:
            with contextlib.suppress(FleetXError):  # The next job does it otherwise.
                self.servers.each(lambda api: api.unload_adapters())
        self.servers.close()
        if self._guard is not None:
            self._guard.stop()
            self._guard = None

    def _can_send_adapter(self) -> bool:
        module, learner = self._module, self._learner
        if module._lora is None or self._settings.merge_lora:
            if module._lora is None and self._settings.merge_lora:
                notice("Model.rollout.merge_lora has no effect without Model.lora.")
            return False
        is_plain = type(module).plain_weights is CausalLMModule.plain_weights and not module._lora.trainable_tokens
        if is_plain and not any(map(lora.plain_name, learner.trained)):
            return True
        notice("The rollout engine gets all weights, merged: more is trained than an adapter for it can hold.")
        return False

    def _open(self, weights: Iterable[tuple[str, np.ndarray]]) -> None:
        servers, start = self.servers, self._folder / "start"
        self._earlier.clear()
        all_or_none(self._prepare_folder)
        if servers.are_own:
            first = transfer.frozen_weights(self._learner) if self._sends_adapter else weights
            transfer.write_model(self._learner, first, start if servers.leads else None, with_tokenizer=True)
            self.wake()
        servers.open(str(start))

    def _prepare_folder(self) -> None:
        if not self.servers.leads:
            return
        for stale in self._folder.parent.glob(f"{self._prefix}*") if self._owns_parent else [self._folder]:
            shutil.rmtree(stale, ignore_errors=True)
        if self._guard is None:
            clients = [self.servers.client(url) for url in self._settings.urls if self._sleeps]
            urls = [client.url + APIS[self._settings.engine].wake_route for client in clients]
            headers = clients[0].headers if clients else {}
            self._guard = Guard({"remove": str(self._folder), "wake": urls, "headers": headers})

    def _refresh(self, api: Api, folder: Path | None) -> Sample:
        """Also one that another job has left asleep is woken, as a request to it would hang."""
        if folder is not None:
            api.wake(only_weights=True)  # The room of its cache is free for loading.
            try:
                api.load_adapter(folder.name, folder) if self._sends_adapter else api.load_weights(folder)
            except RunError as error:
                hint = f"It must see {folder}, which Model.rollout.weights_dir moves"
                if self._sends_adapter:
                    hint += ", and allow LoRA updates, unless Model.rollout.merge_lora is set"
                raise type(error)(f"{error} {hint}.") from None
        api.wake()
        prompt = self._probe_prompt().token_ids
        count = min(_PROBE_ANSWER, self._positions() - len(prompt))
        return api.sample(prompt, Sampling(max_new_tokens=count, temperature=0, seed=0))

    def _positions(self) -> int:
        positions: int = self._module.model.spec.max_positions
        return min(positions, self.context or positions)

    def _probe_prompt(self) -> Prompt:
        """Tokens from all over the vocabulary, after which no model is so sure as to hide a change."""
        tokenizer, size = self._module.tokenizer, self._module.model.spec.vocab_size
        length = max(1, min(_PROBE_PROMPT, self._positions() - _PROBE_ANSWER))
        ids = np.random.default_rng(0).integers(min(size, tokenizer.vocab_size if tokenizer else size), size=length)
        return Prompt(tuple(ids.tolist()), {}, "the trial text")


def complete(api: Api, generator: Generator, prompt: Sequence[int], sampling: Sampling) -> Completion:
    """The server chooses the tokens. Their text, and where it ends, are found as in our own generation."""
    ends = sorted({*generator.eos_ids, *sampling.stop_token_ids})
    sample = api.sample(prompt, dataclasses.replace(sampling, stop_token_ids=ends))
    if not all(0 <= token < generator.vocab_size for token in sample.token_ids):
        raise api.malformed(f"tokens of the model's {generator.vocab_size}")
    completion = generator.prepare(prompt, dataclasses.replace(sampling, max_new_tokens=len(sample.token_ids)))
    for token, logprob in zip(sample.token_ids, sample.logprobs, strict=True):
        if completion.finish_reason is None:
            completion.advance(token, TokenScore(token, logprob, 0, ()))
    if sample.stopped:
        completion.finish_reason = "stop"
    return completion
