"""Requests and errors in OpenAI's form, with the extensions that vLLM's clients use."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from ppfleetx.data.text.chat import check_messages
from ppfleetx.errors import DataError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.log import notice
from ppfleetx.serving.tool_calls import Tools

Count = Annotated[StrictInt, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
MAX_STOPS, MAX_STOP_LENGTH = 16, 256

_LACKS = "unsupported_parameter"
_UNCONSTRAINED = "It does not constrain what the model writes, so ask for the form in the prompt."
_ADVICE = {
    **dict.fromkeys(("response_format", "strict"), _UNCONSTRAINED),
    **dict.fromkeys(("functions", "function_call"), "Use tools."),
    "reasoning_effort": "Give the template's own variable, such as enable_thinking, in chat_template_kwargs.",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    neutral: ClassVar[dict[str, list[Any]]] = {}
    """Features that this server lacks, each with the values that do not ask for it."""

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if value not in (None, *cls.neutral.get(key, ()))}


class StreamOptions(_Fields):
    neutral: ClassVar[dict[str, list[Any]]] = {"include_obfuscation": [False]}

    include_usage: bool = False


class Request(_Fields):
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[StrictInt, Field(ge=1)] = 1
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        [], max_length=MAX_STOPS, fail_fast=True
    )
    seed: StrictInt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    # vLLM's extensions
    top_k: Annotated[StrictInt, Field(ge=-1)] = 0
    repetition_penalty: float = Field(1.0, gt=0)
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: list[Count] = Field([], fail_fast=True)
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def completion_count(self) -> int:
        return self.n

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
            top_k=max(self.top_k, 0) if self.top_p else 1,
            top_p=self.top_p or 1.0,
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
    neutral: ClassVar[dict[str, list[Any]]] = {"best_of": [1], "suffix": [""]}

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

    def completion_count(self) -> int:
        return len(self.prompt) * self.n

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


class Function(_Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None

    neutral: ClassVar[dict[str, list[Any]]] = {"strict": [False]}


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class ChatRequest(Request):
    neutral: ClassVar[dict[str, list[Any]]] = {
        "functions": [[]],
        "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "store": [False],
        "service_tier": ["auto", "default"],
        "verbosity": ["medium"],
        "prompt_cache_retention": ["in_memory"],
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    # Labels, like `user`, which no answer depends on.
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @model_validator(mode="after")
    def _settle(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.tool_choice not in ("auto", "none"):
            message = f'This server takes a tool_choice of "auto" or "none". {_UNCONSTRAINED}'
            raise ApiError(400, message, param="tool_choice", code=_LACKS)
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def prompts(self, generator: Generator) -> list[list[int]]:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        for number, message in enumerate(messages):
            _refuse_unsupported(message, f"messages.{number}")
            _refusal_as_content(message)
            if message["role"] == "assistant" and not message.get("tool_calls"):
                message.setdefault("content", "")
            if message["role"] == "developer":  # OpenAI's newer name, which chat templates do not know.
                message["role"] = "system"
        check_messages(messages, any_role=True)  # It refuses images, whose paths would be read on this machine.
        tools = {"tools": [tool.model_dump(exclude_none=True) for tool in self.tools]} if self.tools else {}
        variables = self.chat_template_kwargs | tools
        prompt = generator.chat_prompt(messages, **variables)
        # A tool's name only repeats that of its call.
        unnamed = [{k: v for k, v in one.items() if k != "name" or one["role"] == "tool"} for one in messages]
        with contextlib.suppress(DataError):  # Then the template needs the names.
            if unnamed != messages and generator.chat_prompt(unnamed, **variables) == prompt:
                notice("The chat template leaves out the name of a message, so the model is not shown it.")
        return [generator.encode(prompt)]

    def callable_tools(self) -> Tools:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        return {function.name: function.parameters or {} for function in functions}

    def top_logprobs_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _refuse_unsupported(message: dict[str, Any], place: str) -> None:
    if "audio" in message:
        param = f"{place}.audio"
        raise ApiError(400, f"This server does not support {param}. Send text.", param=param, code=_LACKS)
    calls = message.get("tool_calls")
    for number, call in enumerate(calls if isinstance(calls, list) else []):
        if isinstance(call, dict) and call.get("type") == "custom":
            param = f"{place}.tool_calls.{number}.custom"
            raise ApiError(400, f"This server does not support {param}. Use a function.", param=param, code=_LACKS)


def _refusal_as_content(message: dict[str, Any]) -> None:
    """It is what the assistant said, and templates know only content."""
    refusal, content = message.pop("refusal", None), message.get("content")
    if refusal and not content:
        message["content"] = refusal
        return
    if refusal:
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        content = [*parts, {"type": "text", "text": refusal}]
    if isinstance(content, list):
        message["content"] = [
            {"type": "text", "text": part.get("refusal")}
            if isinstance(part, dict) and part.get("type") == "refusal"
            else part
            for part in content
        ]


RequestType = TypeVar("RequestType", bound=Request)


def parse(kind: type[RequestType], body: bytes) -> RequestType:
    try:
        return kind.model_validate_json(body)
    except ValidationError as invalid:
        error = invalid.errors(include_url=False, include_context=False, include_input=False)[0]
    param = ".".join(map(str, error["loc"])) or None
    if error["type"] == "extra_forbidden":
        advice = _ADVICE.get(str(error["loc"][-1]), "Leave it out.")
        raise ApiError(400, f"This server does not support {param}. {advice}", param=param, code=_LACKS)
    raise ApiError(400, f"{param or 'The request'}: {error['msg'].removeprefix('Value error, ')}.", param=param)
