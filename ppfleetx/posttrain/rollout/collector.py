"""Running prompts, on all ranks, through the rollout engine and the scheduler that answers between turns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ppfleetx.config import load_named
from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.core import Learner
from ppfleetx.core.weights import each_whole_tensor
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.data.formats.jsonl import describe
from ppfleetx.data.loading.fetcher import blame
from ppfleetx.data.text.encoding import STAND_IN
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.distributed.rng import derive_seed, preserved_streams, seed_streams
from ppfleetx.distributed.timers import span
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.generation import Sampling
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.rollout.engine import LocalEngine, RolloutEngine
from ppfleetx.posttrain.rollout.record import Rollout

Scheduler = Callable[[Rollout], str | None]
"""From a rollout so far to the reply, or to None if it is over."""


def follow_ups(rollout: Rollout) -> str | None:
    """Reply with the row's `follow_ups`, one after the other."""
    replies = rollout.row.get("follow_ups")
    if replies is None:
        return None
    if not isinstance(replies, list) or not all(isinstance(reply, str) for reply in replies):
        raise DataError(f'{rollout.prompt.place}: "follow_ups" must be a list of strings, not {describe(replies)}.')
    return replies[len(rollout.replies)] if len(rollout.replies) < len(replies) else None


def instantiate(kind: Any, key: str, *arguments: Any) -> Any:
    """A failure in the user's constructor is one message."""
    try:
        return kind(*arguments)
    except Exception as error:
        raise blame(f"{key} cannot be built", error) from error


def load_function(name: object, builtins: dict[str, Scheduler], key: str) -> Callable[[Rollout], object]:
    """A function, or an instance of a class that takes no arguments."""
    found = load_named(name, builtins, key)
    function = instantiate(found, key) if isinstance(found, type) else found
    if not callable(function):
        raise ConfigError(f"{key}: {name} must be a function of a Rollout, or a class with __call__.")
    return function


def reply_ids(rollout: Rollout, reply: str, tokenizer: Tokenizer | None) -> list[int]:
    """The tokens between the model's last and its next. In a chat, they close its turn and hold the user's."""
    if tokenizer is None:
        raise DataError("A scheduler's reply needs a tokenizer. Set Model.tokenizer.")
    if rollout.prompt.messages is None:
        return tokenizer.encode_after("\n", reply)
    turns = [{"role": "assistant", "content": STAND_IN}, {"role": "user", "content": reply}]
    _, text = tokenizer.template(rollout.prompt.variables).fit([*rollout.prompt.messages, *turns], True)
    _, found, rest = text.partition(STAND_IN)
    if not found:
        raise DataError("The chat template leaves out the assistant's turns, so it cannot hold several.")
    ids = tokenizer.encode_after("\n", rest)
    has_closed_its_turn = not rollout.truncated and ids[:1] == rollout.token_ids[-1:]
    return ids[1:] if has_closed_its_turn else ids


_Job = tuple[Rollout, int]


class Collector:
    """`max_positions` bounds a rollout, for every model that will read it."""

    def __init__(self, learner: Learner, settings: RolloutKeys, max_positions: int) -> None:
        self._learner, self._settings, self._max_positions = learner, settings, max_positions
        self._module: Any = learner.module
        self._scheduler = None
        if settings.scheduler is not None:
            self._scheduler = load_function(settings.scheduler, {"follow_ups": follow_ups}, "Model.rollout.scheduler")
        self.engine = _build_engine(learner, settings)
        if settings.offload_optimizer and learner.optimizer is not None:
            learner.offload_optimizer("Model.rollout.offload_optimizer")

    def collect(self, prompts: Sequence[Prompt], seeds: Sequence[int], greedy: bool = False) -> list[Rollout]:
        """One rollout for each of this data rank's prompts, from the current weights. All ranks call it together."""
        group = topology.current().same_samples
        jobs = [(Rollout.start(prompt), seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        mine = jobs[group.rank :: group.size]  # Each rank of a tensor-parallel group has the whole model here.
        with span("forward"), preserved_streams():
            self.engine.wake()
            try:
                self.engine.update_weights(self._weights())
                all_or_none(lambda: self._converse(mine, greedy))
            finally:
                self.engine.sleep()
        parts = group.gather([rollout for rollout, _ in mine])
        return [parts[index % group.size][index // group.size] for index in range(len(jobs))]

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """Our own engine takes them on the device. Other engines, and what merges adapters, get arrays."""
        learner, module = self._learner, self._module
        are_plain = type(module).plain_weights is CausalLMModule.plain_weights and module._lora is None
        if are_plain and type(self.engine) is LocalEngine:
            yield from each_whole_tensor(learner.executor, learner.state)
        else:
            yield from module.plain_weights(learner.each_whole_weight())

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
