"""Answers in OpenAI's form, whole or as the chunks of a stream."""

from __future__ import annotations

import functools
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.generation import Completion, TokenScore
from ppfleetx.serving.protocol import ApiError, ChatRequest, Request, TextRequest
from ppfleetx.serving.scheduler import Progress
from ppfleetx.serving.tool_calls import CallFormat, CallReader

Json = dict[str, Any]


class Vocabulary:
    """How single tokens and tool calls read."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.has_text = tokenizer is not None
        # Some tokenizers drop the leading space of a text's first token, so each is read after another.
        self._lead = [] if tokenizer is None else tokenizer.encode("a", special_tokens=False)
        self.token = functools.cache(self._token)

    def text(self, ids: Sequence[int]) -> str:
        return "" if self._tokenizer is None else self._tokenizer.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        text = self.token(token)
        if self._tokenizer is not None and "\N{REPLACEMENT CHARACTER}" in text:
            return self._tokenizer.partial_bytes(token) or text.encode()
        return text.encode()

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        return None if self._tokenizer is None else CallFormat.of(self._tokenizer)

    def _token(self, token: int) -> str:
        if self._tokenizer is None:
            return f"token_id:{token}"
        lead = self._tokenizer.decode(self._lead, special_tokens=True)
        return self._tokenizer.decode([*self._lead, token], special_tokens=True).removeprefix(lead)


class Reply(ABC):
    prefix: ClassVar[str]
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: Request, completions: Sequence[Completion], model: str, vocabulary: Vocabulary) -> None:
        self.request = request
        self.completions = completions
        self._vocabulary = vocabulary
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = []
        for index, completion in enumerate(self.completions):
            choices.append(self._choice(index, slice(0, None), completion.finish_reason))
            if self.request.prompt_logprobs is not None:
                choices[-1]["prompt_logprobs"] = self._prompt_logprobs(completion, self.request.prompt_logprobs)
        return {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()}

    def chunk(self, progress: Progress) -> Json:
        newest = slice(max(progress.tokens - 1, 0), progress.tokens)
        choice = self._choice(progress.choice, newest, progress.finish_reason)
        usage = {"usage": None} if self.request.stream_options.include_usage else {}
        return {**self._head, "object": self.chunk_kind, "choices": [choice], **usage}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _content(self, index: int, tokens: slice) -> Json:
        """The text and log-probabilities of some of a completion's tokens."""

    def _choice(self, index: int, tokens: slice, finish_reason: str | None) -> Json:
        choice = {"index": index, **self._content(index, tokens), "finish_reason": finish_reason}
        if self.request.return_token_ids or not self._vocabulary.has_text:
            choice["token_ids"] = self.completions[index].token_ids[tokens]
            if tokens.start == 0:
                choice["prompt_token_ids"] = self.completions[index].prompt_ids
        return choice

    def _prompt_logprobs(self, completion: Completion, top: int) -> list[Json | None]:
        """vLLM's form: by token id, the prompt's own token first and then the likeliest. The first token has none."""
        positions: list[Json | None] = [None]
        for score in completion.prompt_logprobs:
            entries = {score.token_id: (score.logprob, score.rank)}
            entries.update({token: (logprob, rank) for rank, (token, logprob) in enumerate(score.top[:top], 1)})
            positions.append(
                {
                    str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._vocabulary.token(token)}
                    for token, (logprob, rank) in entries.items()
                }
            )
        return positions

    def _usage(self) -> Json:
        prompt = sum(len(completion.prompt_ids) for completion in self.completions[:: self.request.n])
        new = sum(len(completion.token_ids) for completion in self.completions)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


class TextReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    request: TextRequest

    @functools.cached_property
    def _offsets(self) -> list[int]:
        """For each choice, where its next token begins."""
        return [0] * len(self.completions)

    def _content(self, index: int, tokens: slice) -> Json:
        completion = self.completions[index]
        text, ids = "".join(completion.pieces[tokens]), completion.token_ids[tokens]
        scores: list[TokenScore | None] = [*completion.logprobs[tokens]]
        if self.request.echo and tokens.start == 0:
            prompt = self.request.prompt[index // self.request.n]
            text = (prompt if isinstance(prompt, str) else self._vocabulary.text(prompt)) + text
            ids, scores = completion.prompt_ids + ids, [None, *completion.prompt_logprobs, *scores]
        if self.request.logprobs is None:
            return {"text": text, "logprobs": None}
        words, offsets = [self._vocabulary.token(token) for token in ids], []
        for word in words:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(word)
        logprobs = {
            "tokens": words,
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._top(score) for score in scores],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, score: TokenScore) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*score.top[: self.request.logprobs], (score.token_id, score.logprob)):
            top.setdefault(self._vocabulary.token(token), logprob)  # Parts of characters all read alike.
        return top


class ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    request: ChatRequest

    def __init__(self, request: Request, completions: Sequence[Completion], model: str, vocabulary: Vocabulary) -> None:
        super().__init__(request, completions, model, vocabulary)
        self._readers: list[CallReader] = []
        if tools := self.request.callable_tools():
            if (form := vocabulary.call_format) is None:
                message = (
                    "This model's chat template does not write tool calls in a form that this server reads. "
                    "Leave out tools, or give the server a --tokenizer whose template writes them as JSON."
                )
                raise ApiError(400, message, param="tools", code="unsupported_parameter")
            self._readers = [CallReader(form, tools) for _ in completions]

    def whole(self) -> Json:
        reply = super().whole()
        if self.request.prompt_logprobs is not None:  # All choices share the prompt, so vLLM gives these once.
            for choice in reply["choices"]:
                reply["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return reply

    def _choice(self, index: int, tokens: slice, finish_reason: str | None) -> Json:
        choice = super()._choice(index, tokens, finish_reason)
        if not self._readers:
            return choice
        reader, message = self._readers[index], choice["delta" if self.request.stream else "message"]
        text = reader.add(message["content"])
        rest, calls = reader.finish() if finish_reason else ("", [])
        message["content"] = text + rest or (None if calls else "")
        if calls:
            choice["finish_reason"] = "tool_calls" if finish_reason == "stop" else finish_reason
            message["tool_calls"] = [
                {
                    **({"index": number} if self.request.stream else {}),
                    "id": uuid.uuid4().hex[:9],  # Mistral's templates refuse another length.
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
                }
                for number, call in enumerate(calls if self.request.parallel_tool_calls else calls[:1])
            ]
        return choice

    def _content(self, index: int, tokens: slice) -> Json:
        completion = self.completions[index]
        message = {"role": "assistant"} if tokens.start == 0 else {}
        message["content"] = "".join(completion.pieces[tokens])
        logprobs = None
        if completion.sampling.logprobs is not None:
            logprobs = {
                "content": [
                    {**self._entry(score.token_id, score.logprob), "top_logprobs": [self._entry(*t) for t in score.top]}
                    for score in completion.logprobs[tokens]
                ]
            }
        return {"delta" if self.request.stream else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {"token": vocabulary.token(token), "logprob": logprob, "bytes": list(vocabulary.token_bytes(token))}
