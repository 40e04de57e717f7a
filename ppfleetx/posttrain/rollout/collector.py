"""Running prompts, on all ranks, through the rollout engine and the scheduler that answers between turns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import paddle

from ppfleetx.config import load_named
from ppfleetx.config.schema.posttrain import SERVER_ENGINES, RolloutKeys, ServerKeys
from ppfleetx.core import Learner
from ppfleetx.core.weights import each_whole_tensor
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.data.formats.jsonl import describe
from ppfleetx.data.loading.fetcher import blame
from ppfleetx.data.text.encoding import STAND_IN
from ppfleetx.data.text.images import WithImages
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.distributed.rng import derive_seed, preserved_streams, seed_streams
from ppfleetx.distributed.timers import span
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import ConfigError, DataError, RunError
from ppfleetx.generation import Completion, Sampling
from ppfleetx.log import notice
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.rollout.engine import LocalEngine, RolloutEngine
from ppfleetx.posttrain.rollout.experience import Experience
from ppfleetx.posttrain.rollout.record import Rollout
from ppfleetx.posttrain.rollout.scoring import join_shares, logprobs_from_output, own_share, read_rows
from ppfleetx.posttrain.rollout.served import ServedEngine, default_gap_limit

T = TypeVar("T")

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
    turns: list[dict[str, Any]] = [{"role": "assistant", "content": STAND_IN}, {"role": "user", "content": reply}]
    if tokenizer.images is not None:  # Such templates may read only parts.
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    _, text = tokenizer.template(rollout.prompt.variables).fit([*rollout.prompt.messages, *turns], True)
    _, found, rest = text.partition(STAND_IN)
    if not found:
        raise DataError("The chat template leaves out the assistant's turns, so it cannot hold several.")
    ids = tokenizer.encode_after("\n", rest)
    has_closed_its_turn = not rollout.truncated and ids[:1] == rollout.token_ids[-1:]
    return ids[1:] if has_closed_its_turn else ids


_Job = tuple[Rollout, int]


class Collector:
    """`max_positions` bounds a rollout, for every model that will read it. `group_size` are run for each prompt."""

    def __init__(self, learner: Learner, settings: RolloutKeys, max_positions: int, group_size: int = 1) -> None:
        self._learner, self._settings, self._max_positions = learner, settings, max_positions
        self._rows = learner.config.Global.micro_batch_size * group_size
        self._module: Any = learner.module
        self._scheduler = None
        if settings.scheduler is not None:
            self._scheduler = load_function(settings.scheduler, {"follow_ups": follow_ups}, "Model.rollout.scheduler")
        self.engine = _build_engine(learner, settings)
        self._served = self.engine if isinstance(self.engine, ServedEngine) else None
        self._gap_limit = settings.max_logprob_gap
        if self._served is not None and self._gap_limit is None:
            self._gap_limit = default_gap_limit(learner.precision.dtype)
        self.checks_gap = self._gap_limit is not None
        if settings.offload_optimizer and learner.optimizer is not None:
            learner.offload_optimizer("Model.rollout.offload_optimizer")

    def collect(self, prompts: Sequence[Prompt], seeds: Sequence[int], greedy: bool = False) -> list[Rollout]:
        """One rollout for each of this data rank's prompts, from the current weights. All ranks call it together."""
        return self._surviving(lambda: self._collect(_jobs(prompts, seeds), greedy))

    def collect_ahead(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> Callable[[], list[Rollout]]:
        """Have the server begin. All ranks call the result together, before the weights change, for the rollouts.

        Only the first turn runs meanwhile: a scheduler shares the random generators with training.
        """
        with span("forward"), preserved_streams():
            self._surviving(self._update_engine)
        jobs = _jobs(prompts, seeds)
        pool = ThreadPoolExecutor(1)
        begun = [pool.submit(self._generate, jobs, 0, False).result]
        pool.shutdown(wait=False)

        def attempt() -> list[Rollout]:
            return self._collect(jobs, False, begun.pop()) if begun else self._collect(_jobs(prompts, seeds), False)

        return lambda: self._surviving(attempt)

    def _surviving(self, action: Callable[[], T]) -> T:
        return action() if self._served is None else self._served.servers.surviving(action)

    def _update_engine(self) -> None:
        self.engine.wake()
        self.engine.update_weights(self._weights())

    def _collect(
        self, jobs: list[_Job], greedy: bool, first_turn: Callable[[], list[Completion]] | None = None
    ) -> list[Rollout]:
        with span("forward"), preserved_streams():
            try:
                if first_turn is None:
                    self._update_engine()
                all_or_none(lambda: self._converse(jobs, greedy, first_turn))
            except BaseException:
                if self._served is None:  # A server's sleep takes all ranks, and they may not all be here.
                    self.engine.sleep()
                raise
            self.engine.sleep()
            rollouts = join_shares([rollout for rollout, _ in jobs])
            if self._gap_limit is not None:
                self._check(rollouts, self._gap_limit)
        return rollouts

    def _check(self, rollouts: list[Rollout], limit: float) -> None:
        """Before anything learns from them, so that a checkpoint made on failure is sound."""
        if self._served is not None:
            self._served.check_weights(lambda probes: [row[:, 0] for row in self._score(probes, [1.0])], limit)
        scores = self._score(rollouts, list(dict.fromkeys([1.0, self._settings.temperature])))
        for rollout, ours in zip(rollouts, scores, strict=True):
            rollout.gap = float(np.abs(ours[:, 0] - np.array(rollout.logprobs)).sum())
            rollout.trainer_logprobs = ours[:, -1].tolist()
        mine = [sum(rollout.gap or 0.0 for rollout in rollouts), sum(len(rollout.logprobs) for rollout in rollouts)]
        total, count = np.sum(topology.current().world.gather(mine), axis=0)
        if count and not total / count <= limit:
            error = RunError(
                f"The rollout engine's log-probabilities are {total / count:.3g} from the trainer's for the same "
                f"weights, and Model.rollout.max_logprob_gap is {limit:g}. "
                + ("Check the engine, or raise that." if self._served is None else self._served.advice())
            )
            error.on_all_ranks = True
            raise error

    def _score(self, rollouts: list[Rollout], temperatures: list[float]) -> list[np.ndarray]:
        """For each rollout, a row for each own token and a column for each temperature."""

        def read(output: paddle.Tensor, batch: Experience) -> paddle.Tensor:
            return paddle.stack([logprobs_from_output(self._module, output, batch, one) for one in temperatures], 1)

        order = sorted(range(len(rollouts)), key=lambda index: len(rollouts[index].token_ids))  # For less padding.
        rows = [rollouts[index] for index in order]
        found = read_rows(self._learner, rows, self._rows, lambda part: Experience.of(part, None), read)
        return [found[place] for place in np.argsort(order)]

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """Our own engine takes them on the device. Other engines, and what merges adapters, get arrays."""
        learner, module = self._learner, self._module
        are_plain = type(module).plain_weights is CausalLMModule.plain_weights and module._lora is None
        if are_plain and type(self.engine) is LocalEngine:
            yield from each_whole_tensor(learner.executor, learner.state)
        else:
            yield from module.plain_weights(learner.each_whole_weight())

    def _generate(self, jobs: list[_Job], turn: int, greedy: bool) -> list[Completion]:
        samplings = [self._sampling(rollout, derive_seed(seed, turn), greedy) for rollout, seed in jobs]
        prompts = [
            WithImages(one.token_ids, one.prompt.images) if one.prompt.images else one.token_ids for one, _ in jobs
        ]
        return self.engine.generate(prompts, samplings)

    def _converse(self, jobs: list[_Job], greedy: bool, first_turn: Callable[[], list[Completion]] | None) -> None:
        for turn in range(self._settings.max_turns):
            if not jobs:
                return
            completions = first_turn() if first_turn and not turn else self._generate(jobs, turn, greedy)
            for (rollout, _), completion in zip(jobs, completions, strict=True):
                if not 0 < len(completion.token_ids) == len(completion.logprobs):
                    raise ConfigError("Model.rollout.engine must give at least one token, and a logprob for each.")
                rollout.extend(list(completion.token_ids), own=True)
                rollout.logprobs += [score.logprob for score in completion.logprobs]
                rollout.turns.append(completion.text)
                rollout.truncated = completion.finish_reason == "length"
            if turn + 1 < self._settings.max_turns:
                jobs = [(rollout, seed) for rollout, seed in jobs if self._reply(rollout, seed)]

    @property
    def _positions(self) -> int:
        context = self._served and self._served.context
        if context and context < self._max_positions:
            notice(f"The rollout engine takes {context} tokens, fewer than the model. Rollouts end there.")
        return min(context or self._max_positions, self._max_positions)

    def _sampling(self, rollout: Rollout, seed: int, greedy: bool) -> Sampling:
        settings, room = self._settings, self._positions - len(rollout.token_ids)
        if room < 1:
            raise DataError(f"{rollout.prompt.place}: the prompt fills all {self._positions} positions. Shorten it.")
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
        if len(rollout.token_ids) + len(ids) >= self._positions:
            rollout.truncated = True
            return False
        rollout.extend(ids, own=False)
        rollout.replies.append(reply)
        return True


def _jobs(prompts: Sequence[Prompt], seeds: Sequence[int]) -> list[_Job]:
    return own_share([(Rollout.start(prompt), seed) for prompt, seed in zip(prompts, seeds, strict=True)])


def _build_engine(learner: Learner, settings: RolloutKeys) -> RolloutEngine:
    key = "Model.rollout.engine"
    kind = load_named(settings.engine, {"local": LocalEngine, **dict.fromkeys(SERVER_ENGINES, ServedEngine)}, key)
    idle = {LocalEngine: [*ServerKeys.model_fields, "sleep", "weights_dir", "merge_lora"], ServedEngine: ["cache_gb"]}
    for name in settings.changed(idle.get(kind, ())):
        notice(f"Model.rollout.{name} has no effect on the engine {settings.engine}.")
    if kind is ServedEngine:
        return ServedEngine(learner, settings)
    engine = instantiate(kind, key, learner, settings)
    if missing := [name for name in ("wake", "update_weights", "generate", "sleep") if not hasattr(engine, name)]:
        raise ConfigError(f"{key}: {type(engine).__name__} lacks {', '.join(missing)}. Follow RolloutEngine.")
    return engine
