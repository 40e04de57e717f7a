"""Requests and errors in OpenAI's form, with the extensions that vLLM's clients use."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from ppfleetx.data.text.chat import check_messages
from ppfleetx.generation import Generator, Sampling

Count = Annotated[StrictInt, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
MAX_STOPS, MAX_STOP_LENGTH = 16, 256


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(_Fields):
    include_usage: bool = False


class Request(_Fields):
    neutral: ClassVar[dict[str, Any]] = {}
    """Features that this server lacks, each with the value that does not ask for it."""

    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[StrictInt, Field(ge=1)] = 1
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    seed: StrictInt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    # vLLM's extensions
    top_k: Annotated[StrictInt, Field(ge=-1)] = 0
    repetition_penalty: float = Field(1.0, gt=0)
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: list[Count] = []
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None}
        return {key: value for key, value in given.items() if cls.neutral.get(key) != value}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def prompts(self, generator: Generator) -> list[list[int]]:
        raise NotImplementedError

    def top_logprobs_wanted(self) -> int | None:
        raise NotImplementedError

    def prompt_logprobs_wanted(self) -> int | None:
        return self.prompt_logprobs

    def sampling(self, max_logprobs: int) -> Sampling:
        for name, count in (("logprobs", self.top_logprobs_wanted()), ("prompt_logprobs", self.prompt_logprobs)):
            if (count or 0) > max_logprobs:
                raise ApiError(
                    400,
                    f"Requested {name} of {count}, which is greater than max allowed: {max_logprobs}. "
                    "Ask for fewer, or start the server with a larger --max-logprobs.",
                    param=name,
                )
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed. Leave stream out.", param="prompt_logprobs")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ApiError(400, f"min_tokens must be at most max_tokens ({self.max_tokens}).", param="min_tokens")
        return Sampling(
            max_new_tokens=self.max_tokens,
            min_new_tokens=self.min_tokens,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            seed=None if self.seed is None else self.seed % 2**64,
            logprobs=self.top_logprobs_wanted(),
            prompt_logprobs=self.prompt_logprobs_wanted(),
        )


class TextRequest(Request):
    neutral: ClassVar[dict[str, Any]] = {"best_of": 1, "suffix": ""}

    prompt: list[Any]
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> list[Any]:
        def is_one(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))

        if is_one(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_one, prompt)):
            return prompt
        raise ValueError("must be text, a list of token ids, or a list of either")

    def prompts(self, generator: Generator) -> list[list[int]]:
        return [generator.encode(prompt) for prompt in self.prompt]

    def top_logprobs_wanted(self) -> int | None:
        return self.logprobs

    def prompt_logprobs_wanted(self) -> int | None:
        counts = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in counts if count is not None), default=None)


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # Clients send our own answers back, with fields of their own.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None


class ChatRequest(Request):
    neutral: ClassVar[dict[str, Any]] = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "store": False,
    }

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _settle(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def prompts(self, generator: Generator) -> list[list[int]]:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        for message in messages:
            if message["role"] == "developer":  # OpenAI's newer name, which chat templates do not know.
                message["role"] = "system"
        check_messages(messages, any_role=True)  # It refuses images, whose paths would be read on this machine.
        return [generator.encode(generator.chat_prompt(messages, **self.chat_template_kwargs))]

    def top_logprobs_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


RequestType = TypeVar("RequestType", bound=Request)


def parse(kind: type[RequestType], body: bytes) -> RequestType:
    try:
        return kind.model_validate_json(body)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    param = ".".join(map(str, error["loc"])) or None
    if error["type"] == "extra_forbidden":
        raise ApiError(400, f"This server does not support {param}.", param=param, code="unsupported_parameter")
    raise ApiError(400, f"{param or 'The request'}: {error['msg'].removeprefix('Value error, ')}.", param=param)
