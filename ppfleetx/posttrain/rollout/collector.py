"""Running prompts through the rollout engine and the scheduler, on all ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ppfleetx.config import load_named
from ppfleetx.config.rollout_keys import RolloutKeys
from ppfleetx.core import Learner
from ppfleetx.data.prompt_dataset import Prompt
from ppfleetx.data.reader import blame
from ppfleetx.distributed import topology
from ppfleetx.distributed.agreement import all_or_none
from ppfleetx.distributed.spans import span
from ppfleetx.distributed.streams import derive_seed, preserved_streams, seed_streams
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.generation import Sampling
from ppfleetx.posttrain.rollout.engine import LocalEngine, RolloutEngine
from ppfleetx.posttrain.rollout.record import Rollout
from ppfleetx.posttrain.rollout.turns import instantiate, load_scheduler, reply_ids

_Job = tuple[Rollout, int]


class Collector:
    """`max_positions` bounds a rollout, for every model that will read it."""

    def __init__(self, learner: Learner, settings: RolloutKeys, max_positions: int) -> None:
        self._learner, self._settings, self._max_positions = learner, settings, max_positions
        self._module: Any = learner.module
        self._scheduler = None if settings.scheduler is None else load_scheduler(settings.scheduler)
        self.engine = _build_engine(learner, settings)
        if settings.offload_optimizer and learner.optimizer is not None:
            learner.offload_optimizer("Model.rollout.offload_optimizer")

    def collect(self, prompts: Sequence[Prompt], seeds: Sequence[int], greedy: bool = False) -> list[Rollout]:
        """One rollout for each of this data rank's prompts, from the current weights. All ranks call it together."""
        group = topology.current().mp
        jobs = [(Rollout.start(prompt), seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        mine = jobs[group.rank :: group.size]  # Each rank of a tensor-parallel group has the whole model here.
        with span("forward"), preserved_streams():
            self.engine.wake()
            try:
                self.engine.update_weights(self._module.plain_weights(self._learner.each_whole_weight()))
                all_or_none(lambda: self._converse(mine, greedy))
            finally:
                self.engine.sleep()
        parts = group.gather([rollout for rollout, _ in mine])
        return [parts[index % group.size][index // group.size] for index in range(len(jobs))]

    def _converse(self, jobs: list[_Job], greedy: bool) -> None:
        for turn in range(self._settings.max_turns):
            if not jobs:
                return
            samplings = [self._sampling(rollout, derive_seed(seed, turn), greedy) for rollout, seed in jobs]
            completions = self.engine.generate([rollout.token_ids for rollout, _ in jobs], samplings)
            for (rollout, _), completion in zip(jobs, completions, strict=True):
                if not 0 < len(completion.token_ids) == len(completion.logprobs):
                    raise ConfigError("Model.rollout.engine must give at least one token, and a logprob for each.")
                rollout.extend(list(completion.token_ids), own=True)
                rollout.logprobs += [score.logprob for score in completion.logprobs]
                rollout.turns.append(completion.text)
                rollout.truncated = completion.finish_reason == "length"
            if turn + 1 < self._settings.max_turns:
                jobs = [(rollout, seed) for rollout, seed in jobs if self._reply(rollout, seed)]

    def _sampling(self, rollout: Rollout, seed: int, greedy: bool) -> Sampling:
        settings, room = self._settings, self._max_positions - len(rollout.token_ids)
        if room < 1:
            raise DataError(
                f"{rollout.prompt.place}: the prompt fills all {self._max_positions} positions. Shorten it."
            )
        return Sampling(
            max_new_tokens=min(settings.max_new_tokens, room),
            temperature=0.0 if greedy else settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            stop=settings.stop,
            seed=seed,
            logprobs=0,
        )

    def _reply(self, rollout: Rollout, seed: int) -> bool:
        """Whether the rollout goes on."""
        assert self._scheduler is not None
        seed_streams(seed, "scheduler", len(rollout.turns))
        try:
            reply = self._scheduler(rollout)
        except Exception as error:
            raise blame(f"Model.rollout.scheduler failed on {rollout.prompt.place}", error) from error
        if reply is None:
            return False
        if not isinstance(reply, str):
            raise DataError(f"Model.rollout.scheduler gave a {type(reply).__name__}. Return a reply's text, or None.")
        ids = reply_ids(rollout, reply, self._module.tokenizer)
        if len(rollout.token_ids) + len(ids) >= self._max_positions:
            rollout.truncated = True
            return False
        rollout.extend(ids, own=False)
        rollout.replies.append(reply)
        return True


def _build_engine(learner: Learner, settings: RolloutKeys) -> RolloutEngine:
    key = "Model.rollout.engine"
    engine = instantiate(load_named(settings.engine, {"local": LocalEngine}, key), key, learner, settings)
    if missing := [name for name in ("wake", "update_weights", "generate", "sleep") if not hasattr(engine, name)]:
        raise ConfigError(f"{key}: {type(engine).__name__} lacks {', '.join(missing)}. Follow RolloutEngine.")
    return engine
