"""What we ask of a server, in vLLM's routes and in SGLang's."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ppfleetx.errors import ConfigError, RunError
from ppfleetx.generation import Sampling
from ppfleetx.posttrain.servers.client import Client, Lost, Refused

MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)
ADAPTER_PREFIX = "ppfleetx-adapter-"


class Sample(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    """At temperature 1."""
    stopped: bool
    """Whether a token or a text ended it, and not the length."""


class Api(ABC):
    """One replica. Call `connect` first."""

    wake_route: ClassVar[str]
    """A POST of `{}` to it wakes all of the server."""
    margin: ClassVar[int] = 0
    """Positions of its context that the server keeps for itself."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.card: dict[str, Any] = {}
        self.adapter: str | None = None
        """The name of the adapter that samples."""
        self.context: int | None = None
        """The most tokens of a prompt and its completion together."""
        self._old_adapters: list[str] = []

    def connect(self, wanted: str | None) -> None:
        name, key, answer = self.client.name, self.client.key, self.client.ask("models")
        try:
            cards = {str(card["id"]): card for card in answer["data"]}
        except MALFORMED:
            raise ConfigError(f"{name} lists no models. Check {key}.url.") from None
        self.adapter, self._old_adapters = None, [one for one in cards if one.startswith(ADAPTER_PREFIX)]
        choices = [one for one in cards if one not in self._old_adapters]
        if wanted not in cards and (wanted is not None or len(choices) != 1):
            raise ConfigError(f"{name} serves {choices}. Name one as {key}.model.")
        self.card = cards[wanted or choices[0]]
        # An adapter's card does not tell.
        length = self.card.get("max_model_len") or cards.get(self.card.get("parent") or "", {}).get("max_model_len")
        self.context = length and length - self.margin

    def sample(self, prompt: Sequence[int], sampling: Sampling) -> Sample:
        """`sampling.stop_token_ids` must hold the model's end tokens."""
        with self._expecting("at least one token id, and a finite log-probability for each"):
            ids, logprobs, reason = self._sample(list(prompt), sampling)
            if reason not in ("stop", "length"):
                raise Lost(f"a request ended with {reason!r}")
            found = Sample([int(token) for token in ids], [float(one) for one in logprobs], reason == "stop")
            if not (0 < len(ids) == len(logprobs) and all(map(math.isfinite, found.logprobs))):
                raise ValueError
        return found

    def load_adapter(self, name: str, folder: Path) -> None:
        """Each version needs a name of its own, by which the server's prefix cache tells them apart."""
        self.unload_adapters()
        self.client.send(self._adapter_route("load"), {"lora_name": name, "lora_path": str(folder)})
        self.adapter, self._old_adapters = name, [name]

    def unload_adapters(self) -> None:
        """Those that this job, or an earlier one, has loaded."""
        while self._old_adapters:
            self.client.send(self._adapter_route("unload"), {"lora_name": self._old_adapters.pop()})

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Nothing that was computed with the earlier ones is kept."""

    @abstractmethod
    def sleep(self) -> None:
        """The weights wait in host memory, so that waking alone gives a whole model again."""

    @abstractmethod
    def wake(self, only_weights: bool = False) -> None:
        """It may be awake already."""

    @abstractmethod
    def likeliest(self, prompt: list[int], count: int) -> list[Any]:
        """For each of the prompt's tokens, the likeliest in its place, in the form of vLLM's `prompt_logprobs`."""

    @abstractmethod
    def classify(self, prompt: list[int]) -> float:
        """A reward model's output at the last token."""

    @abstractmethod
    def _sample(self, prompt: list[int], sampling: Sampling) -> tuple[list[Any], list[Any], str]: ...

    @abstractmethod
    def _adapter_route(self, verb: str) -> str: ...

    @contextlib.contextmanager
    def _expecting(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except MALFORMED:
            raise self.malformed(wanted) from None

    def malformed(self, wanted: str) -> RunError:
        return RunError(f"{self.client.name} did not give {wanted}. Check {self.client.key}.engine and url.")


class Vllm(Api):
    """`ppfleetx serve` has the routes that generate and score."""

    wake_route = "/wake_up"

    @property
    def _is_ours(self) -> bool:
        return self.card.get("owned_by") == "ppfleetx"

    def _sample(self, prompt: list[int], sampling: Sampling) -> tuple[list[Any], list[Any], str]:
        request = {
            "model": self.adapter or self.card["id"],
            "prompt": prompt,
            "max_tokens": sampling.max_new_tokens,
            "seed": sampling.seed,
            "stop": list(sampling.stop),
            "stop_token_ids": list(sampling.stop_token_ids),
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            # What is left out would come from the generation_config.json that the server started with.
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "repetition_penalty": 1.0,
            **({} if self._is_ours else {"min_p": 0.0}),
        }
        choice = self.client.ask("completions", request)["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"]

    def load_weights(self, folder: Path) -> None:
        self._control("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        with self._expecting("the outcome of resetting its prefix cache"):
            if not self.client.ask("/reset_prefix_cache", {})["success"]:
                raise Lost("it could not reset its prefix cache, as other requests are running")

    def sleep(self) -> None:
        self._control("/sleep?level=1", {})

    def wake(self, only_weights: bool = False) -> None:
        self._control(self.wake_route + "?tags=weights" * only_weights, {})
        # A request to a sleeping server would hang.
        with self._expecting("whether it is asleep"):
            if not only_weights and self.client.ask("/is_sleeping")["is_sleeping"]:
                raise Lost("it did not wake up")

    def likeliest(self, prompt: list[int], count: int) -> list[Any]:
        request = {"model": self.card["id"], "prompt": prompt, "max_tokens": 1, "temperature": 0}
        # vLLM must write a token, for which a full row leaves no room. So it is to write the row's last one.
        writes_last = len(prompt) == self.context and not self._is_ours
        if writes_last:
            request |= {"prompt": prompt[:-1], "logprobs": count, "return_tokens_as_token_ids": True}
        elif len(prompt) == self.context:
            request["max_tokens"] = 0
        answer = self.client.ask("completions", request | {"prompt_logprobs": count})
        with self._expecting("one entry of prompt_logprobs for each token"):
            entries = list(answer["choices"][0]["prompt_logprobs"])
            if writes_last:
                last = answer["choices"][0]["logprobs"]["top_logprobs"][0]
                entries.append({token.removeprefix("token_id:"): {"logprob": last[token]} for token in last})
            if len(entries) != len(prompt):
                raise ValueError
        return entries

    def classify(self, prompt: list[int]) -> float:
        answer = self.client.ask("/classify", {"model": self.card["id"], "input": prompt, "use_activation": False})
        with self._expecting("one score"):
            (score,) = answer["data"][0]["probs"]
            return float(score)

    def _adapter_route(self, verb: str) -> str:
        return f"{verb}_lora_adapter"

    def _control(self, route: str, body: Any) -> None:
        try:
            self.client.send(route, body)
        except Refused as error:
            raise Refused(f"{error}. For rollouts, start vLLM with VLLM_SERVER_DEV_MODE=1.") from None


class Sglang(Api):
    wake_route = "/resume_memory_occupation"
    margin = 6
    _keeps_weights: bool | None = None

    def _sample(self, prompt: list[int], sampling: Sampling) -> tuple[list[Any], list[Any], str]:
        options = {
            "max_new_tokens": sampling.max_new_tokens,
            "sampling_seed": sampling.seed,
            "stop": list(sampling.stop),
            "stop_token_ids": list(sampling.stop_token_ids),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "repetition_penalty": 1.0,
            "min_p": 0.0,
        }
        request = {"input_ids": prompt, "sampling_params": options, "return_logprob": True, "lora_path": self.adapter}
        found = self.client.ask("/generate", request)["meta_info"]
        scored = found["output_token_logprobs"]
        return [one[1] for one in scored], [one[0] for one in scored], found["finish_reason"]["type"]

    def load_weights(self, folder: Path) -> None:
        self.client.send("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})

    def sleep(self) -> None:
        if self._keeps_weights is None:
            with self._expecting("its arguments"):
                self._keeps_weights = bool(self.client.ask("/server_info").get("enable_weights_cpu_backup"))
        # Without a copy on the host, it would wake with random weights.
        self.client.send("/release_memory_occupation", {"tags": ["kv_cache", *["weights"] * self._keeps_weights]})

    def wake(self, only_weights: bool = False) -> None:
        self.client.send(self.wake_route, {"tags": ["weights"]} if only_weights else {})

    def likeliest(self, prompt: list[int], count: int) -> list[Any]:
        request = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": count,
            "return_text_in_logprobs": True,
        }
        answer = self.client.ask("/generate", request)
        with self._expecting("one entry of input_top_logprobs for each token"):
            found, entries = answer["meta_info"], [None]
            rows = zip(prompt, found["input_token_logprobs"], found["input_top_logprobs"], strict=True)
            return entries + [
                {str(token): {"logprob": logprob, "decoded_token": text} for logprob, token, text in (own, *top)}
                for _, own, top in list(rows)[1:]
            ]

    def classify(self, prompt: list[int]) -> float:
        answer = self.client.ask("/classify", {"input_ids": prompt})
        with self._expecting("one score"):
            (score,) = answer["embedding"]
            return float(score)

    def _adapter_route(self, verb: str) -> str:
        return f"/{verb}_lora_adapter"


APIS: dict[str, type[Api]] = {"vllm": Vllm, "sglang": Sglang}
