import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import paddle
import pytest

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
httpx = pytest.importorskip("httpx")

from ppfleetx.cli.main import main  # noqa: E402
from ppfleetx.generation import Generator, Sampling  # noqa: E402
from ppfleetx.generation.decoder import EagerDecoder  # noqa: E402
from ppfleetx.serving.protocol import ApiError, ChatRequest, parse  # noqa: E402
from ppfleetx.serving.replies import Vocabulary  # noqa: E402
from ppfleetx.serving.server import Server, Settings  # noqa: E402
from tests.serving.test_tool_calls import TEMPLATES  # noqa: E402
from tests.support.decoding import FIXTURES, fixture_model, greedy_cases, log_probabilities  # noqa: E402

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

KEY = "a key"
HELLO = [{"role": "user", "content": "Hello"}]
WAIT = 60
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}}


class Gated(EagerDecoder):
    """The real model, which a test can pause, watch, or make fail."""

    def __init__(self, model):
        super().__init__(model, "float32")
        self.open, self.reached = threading.Event(), threading.Event()
        self.open.set()
        self.rows, self.failure = [], None

    def logits(self, step, cache):
        self.reached.set()
        assert self.open.wait(WAIT)
        self.rows.append(step.input_ids.shape[0])
        if self.failure:
            raise self.failure
        return super().logits(step, cache)

    @contextlib.contextmanager
    def paused(self):
        self.reached.clear()
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()


@contextlib.contextmanager
def serving(generator, max_queue):
    server = Server(generator, Settings("tiny", KEY, 257, 20_000), max_queue)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=(listener,), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread.start()
        try:
            with connect(url) as client:
                client.server = server
                yield client
        finally:
            server.stop()
            thread.join(WAIT)


def connect(url, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=WAIT, http_client=direct)


def raw(client, method, path, **options):
    headers = {"Authorization": f"Bearer {KEY}"}
    return httpx.request(method, str(client.base_url.join(path)), headers=headers, trust_env=False, **options)


def await_in_flight(client, count):
    for _ in range(WAIT * 50):
        if raw(client, "GET", "/health").json()["in_flight"] == count:
            return
        threading.Event().wait(0.02)
    raise AssertionError(f"never {count} in flight")


@pytest.fixture(scope="module")
def decoder():
    return Gated(fixture_model("llama")[0])


@pytest.fixture(scope="module")
def client(decoder):
    with serving(Generator(decoder, fixture_model("llama")[1], max_batch_size=16), max_queue=2) as client:
        yield client


@pytest.fixture
def local():
    return Generator(*fixture_model("llama"))


def complete(client, prompt, **options):
    return client.completions.create(**{"model": "tiny", "prompt": prompt, "temperature": 0, **options})


def test_completions_are_those_of_transformers(client, local):
    cases = greedy_cases("llama")
    reply = complete(client, [case["prompt"] for case in cases], max_tokens=12, n=2)
    assert [choice.text for choice in reply.choices] == [
        local.tokenizer.decode(case["tokens"]) for case in cases for _ in range(2)
    ]
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [(i, "length") for i in range(6)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(len(c["prompt"]) for c in cases), 72)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_sixteen_clients_are_decoded_together_and_get_what_one_does(client, decoder):
    def ask(index):
        return complete(client, "ab cd" * (index % 5) + chr(65 + index), max_tokens=6 + index % 4).choices[0].text

    alone = list(map(ask, range(16)))
    decoder.rows.clear()
    with ThreadPoolExecutor(16) as pool:
        with decoder.paused():
            together = pool.map(ask, range(16))
            await_in_flight(client, 16)
        assert list(together) == alone
    assert max(decoder.rows) == 16


def test_a_stream_adds_up_to_the_whole_answer(client):
    options = {"max_tokens": 20, "temperature": 1.5, "seed": -3, "n": 2, "logprobs": 2, "echo": True}
    whole = complete(client, "héllo", **options)
    *chunks, last = complete(client, "héllo", stream=True, stream_options={"include_usage": True}, **options)
    assert last.usage == whole.usage
    assert whole.choices[0].text != whole.choices[1].text
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            assert [x for part in parts for x in getattr(part.logprobs, field)] == getattr(choice.logprobs, field)


def test_chat_applies_the_template_whole_or_streamed(client, local):
    prompt = local.chat_prompt(HELLO)
    expected = local.generate([prompt], Sampling(max_new_tokens=9, temperature=0))[0]
    options = {"model": "tiny", "temperature": 0, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 3}
    choice = client.chat.completions.create(messages=HELLO, **options).choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    best = np.sort(log_probabilities(fixture_model("llama")[0], prompt + expected.token_ids[:-1]))[-9:, :-4:-1]
    got = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    np.testing.assert_allclose(got, best, atol=1e-4)

    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    with client.chat.completions.stream(messages=in_parts, **options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices[0]
    assert (streamed.message.role, streamed.message.content) == ("assistant", expected.text)
    assert streamed.logprobs.content == choice.logprobs.content


@pytest.mark.parametrize("top", [0, 3, 257])
def test_prompt_logprobs_have_the_form_of_vllm(client, top):
    ids = [5, 200, 17, 99]
    first, *positions = (
        complete(client, ids, max_tokens=1, extra_body={"prompt_logprobs": top}).choices[0].prompt_logprobs
    )
    assert first is None
    for token, given, row in zip(
        ids[1:], positions, log_probabilities(fixture_model("llama")[0], ids[:-1]), strict=True
    ):
        order = np.argsort(-row).tolist()
        assert list(map(int, given)) == list(dict.fromkeys([token, *order[:top]]))
        for key, entry in given.items():
            assert entry["logprob"] == pytest.approx(row[int(key)], abs=1e-4)
            assert entry["rank"] == order.index(int(key)) + 1


def test_echo_scores_a_prompt_without_generating(client, local):
    ids = local.encode("abcd")
    choice = complete(client, "abcd", max_tokens=0, echo=True, logprobs=1).choices[0]
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("abcd", list("abcd"), [0, 1, 2, 3])
    expected = log_probabilities(fixture_model("llama")[0], ids)[range(3), ids[1:]]
    assert choice.logprobs.token_logprobs == [None, *(pytest.approx(value, abs=1e-4) for value in expected)]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("completions", b"{", 400, "Invalid JSON"),
        ("completions", b"[]", 400, "object"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": []}, 400, "empty"),
        ("completions", {"prompt": [1, "a"]}, 400, "list of token ids"),
        ("completions", {"prompt": [257]}, 400, "token 257"),
        ("completions", {"prompt": "a" * 65}, 400, "context is 64"),
        ("completions", {"prompt": "a" * 30_000}, 413, "--max-request-bytes"),
        ("completions", {"prompt": "a", "n": 19}, 400, "--max-queue"),
        ("completions", {"prompt": "a", "max_tokens": -1}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "best_of": 2}, 400, "does not support best_of"),
        ("completions", {"prompt": "a", "prompt_logprobs": 258}, 400, "max allowed: 257"),
        ("completions", {"prompt": "a", "prompt_logprobs": 1, "stream": True}, 400, "cannot be streamed"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "Ask for 'tiny'"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": HELLO, "tools": [{}]}, 400, "tools.0.type"),
        ("chat/completions", {"messages": HELLO, "tools": [TIDE]}, 400, "does not write tool calls"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "type text"),
        ("embeddings", {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_gets_an_error_in_the_form_of_openai(client, path, body, status, words):
    response = raw(client, "POST", path, content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


def test_nulls_and_neutral_values_are_accepted(client):
    body = {"prompt": "a", "max_tokens": 1, "stop": None, "logprobs": None, "best_of": 1, "suffix": None, "top_k": -1}
    assert raw(client, "POST", "completions", json=body).json()["usage"]["completion_tokens"] == 1


def test_the_key_guards_all_but_health(client):
    with connect(client.base_url, key="another") as stranger:
        for call in (
            stranger.models.list,
            lambda: complete(stranger, "a"),
            lambda: stranger.chat.completions.create(model="tiny", messages=HELLO),
        ):
            with pytest.raises(openai.AuthenticationError):
                call()
    assert httpx.get(str(client.base_url.join("/health")), trust_env=False).status_code == 200


def test_a_full_queue_answers_429_and_recovers(client, decoder):
    with ThreadPoolExecutor(1) as pool:
        with decoder.paused():
            filling = pool.submit(complete, client, "a", n=18, max_tokens=2)
            assert decoder.reached.wait(WAIT)
            with pytest.raises(openai.RateLimitError):
                complete(client, "a")
        assert len(filling.result().choices) == 18
    assert complete(client, "a", max_tokens=1).choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generation(client, decoder, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 60, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    decoder.rows.clear()
    with decoder.paused():
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            assert decoder.reached.wait(WAIT)
        await_in_flight(client, 1)  # By its answer, the server has seen the connection close.
    await_in_flight(client, 0)
    assert len(decoder.rows) < 60


def test_a_failure_ends_its_requests_and_not_the_server(client, decoder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "failure", MemoryError("a private detail"))
        with pytest.raises(openai.InternalServerError, match="Its log has the cause"):
            complete(client, "a")
        with pytest.raises(openai.APIError, match="Its log has the cause"):
            list(complete(client, "a", stream=True))
    assert complete(client, "a", max_tokens=1).usage.completion_tokens == 1


def test_the_command_serves_on_loopback_and_ends_on_a_signal():
    case = greedy_cases("qwen2")[0]
    command = [sys.executable, "-m", "ppfleetx", "serve", str(FIXTURES / "qwen2/model"), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with connect(url) as client:  # This model has no tokenizer, so it answers with ids.
                reply = complete(client, case["prompt"], model="model", max_tokens=len(case["tokens"]))
            assert reply.choices[0].token_ids == case["tokens"]
            process.send_signal(signal.SIGTERM)
            assert "Traceback" not in process.communicate(timeout=WAIT)[1]
            assert process.returncode == 143
        finally:
            process.kill()


def test_a_busy_port_or_an_empty_key_is_reported_before_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "no/such/model", "--port", str(taken.getsockname()[1])]) == 2
    assert "already in use" in capsys.readouterr().err
    assert main(["serve", "no/such/model", "--api-key", ""]) == 2
    assert "key is empty" in capsys.readouterr().err


def test_a_chats_parts_nulls_and_variables_reach_the_template(local):
    template = "{{ enable_thinking }}{% for m in messages %}|{{ m.content }}{{ m.tool_calls | length }}{% endfor %}"
    tokenizer = type(local.tokenizer)(local.tokenizer.backend, {"chat_template": template})
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    extra = {"chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": True}
    with serving(Generator(fixture_model("llama")[0], tokenizer), max_queue=2) as client:
        reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=1, extra_body=extra)
    assert tokenizer.decode(reply.choices[0].prompt_token_ids) == "False|a0|1"


TAKEN = {
    "frequency_penalty": 0.5,
    "logit_bias": {"5": 3},
    "logprobs": True,
    "max_completion_tokens": 2,
    "max_tokens": 2,
    "metadata": {"team": "a"},
    "modalities": ["text"],
    "n": 2,
    "parallel_tool_calls": False,
    "presence_penalty": 1,
    "prompt_cache_key": "a",
    "prompt_cache_retention": "in_memory",
    "response_format": {"type": "text"},
    "safety_identifier": "a",
    "seed": -1,
    "service_tier": "auto",
    "stop": "zz",
    "store": False,
    "stream_options": {"include_usage": False, "include_obfuscation": False},
    "temperature": 2,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 1,
    "top_p": 0,
    "user": "a",
    "verbosity": "medium",
}


def test_each_field_of_the_client_is_taken_or_refused_by_name(client):
    messages = [{"role": "assistant", "content": None}, {"role": "user", "content": "a"}]
    reply = client.chat.completions.create(model="tiny", messages=messages, **TAKEN)
    assert len(reply.choices) == 2 and reply.choices[0].message == reply.choices[1].message  # top_p 0 is greedy.
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    for name in fields.keys() - {"messages", "model", *TAKEN} | {"response_format", "store", "service_tier"}:
        with pytest.raises(openai.BadRequestError, match=f"does not support {name}") as refusal:
            client.chat.completions.create(model="tiny", messages=HELLO, **{name: {"type": "other"}})
        assert refusal.value.param == name


def test_each_field_of_the_clients_completions_is_taken_or_refused_by_name(client):
    taken = {"best_of": 1, "echo": True, "logprobs": 1, "suffix": ""}
    fields = openai.types.completion_create_params.CompletionCreateParamsBase.__annotations__
    taken = {name: (TAKEN | taken)[name] for name in fields.keys() - {"model", "prompt"}}
    assert len(complete(client, "a", **taken).choices) == 2
    for name, value in (("best_of", 2), ("suffix", "b")):
        with pytest.raises(openai.BadRequestError, match=f"does not support {name}"):
            complete(client, "a", **{name: value})


def test_each_field_of_a_message_reaches_the_prompt_or_is_named(local, notices):
    def prompt(**fields):
        body = {"messages": [*HELLO, {"role": "assistant", **fields}, *HELLO]}
        return parse(ChatRequest, json.dumps(body).encode()).prompts(local)

    assert prompt(refusal="No.") == prompt(content=[{"type": "refusal", "refusal": "No."}]) == prompt(content="No.")
    with pytest.raises(ApiError, match=r"does not support messages\.1\.audio"):
        prompt(audio={"id": "a"})
    with pytest.raises(ApiError, match=r"does not support messages\.1\.tool_calls\.0\.custom"):
        prompt(tool_calls=[{"id": "a", "type": "custom", "custom": {"name": "a", "input": "b"}}])
    assert not notices
    prompt(content="Hi.", name="guide")
    assert "leaves out the name" in notices[0]


def test_parts_of_characters_have_their_bytes_and_chunks_a_null_usage(client, local):
    body = {"messages": HELLO, "max_tokens": 1, "logprobs": True, "top_logprobs": 257, "stream": True}
    lines = raw(client, "POST", "chat/completions", json=body | {"stream_options": {"include_usage": True}}).text
    first, last = (json.loads(line.removeprefix("data: ")) for line in lines.split("\n\n")[:2])
    assert first["usage"] is None and last["usage"]["completion_tokens"] == 1
    tokens = first["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert {one["bytes"][0] for one in tokens if len(one["bytes"]) == 1} == set(range(256))
    vocabulary = Vocabulary(local.tokenizer)
    assert b"".join(map(vocabulary.token_bytes, local.encode("í 潮🌊"))).decode().endswith("í 潮🌊")


@pytest.mark.parametrize(
    "body",
    [{"messages": [{}] * 250_000}, {"stop_token_ids": [-1] * 250_000}, dict.fromkeys(map(str, range(100_000)), 1)],
)
def test_a_body_of_many_invalid_items_is_refused_without_copying_it_for_each(body):
    text = json.dumps({"messages": HELLO} | body).encode()
    with pytest.raises(ApiError) as refusal:
        parse(ChatRequest, text)
    assert refusal.value.status == 400 and len(str(refusal.value)) < 100


@pytest.mark.parametrize("body", [{"prompt": ["a"] * 1000}, {"prompt": ["a", "b"], "n": 1000}])
def test_too_many_prompts_are_refused_before_any_is_tokenized(client, monkeypatch, body):
    monkeypatch.delattr(Generator, "encode")
    assert "completions, but the server holds" in raw(client, "POST", "completions", json=body).text


@pytest.mark.parametrize("finishes", [True, False])
def test_stopping_finishes_requests_or_fails_them_in_the_form_of_openai(local, caplog, finishes):
    decoder = Gated(fixture_model("llama")[0])

    def ask(stream):
        try:
            reply = complete(client, "a", max_tokens=3, stream=stream, extra_body={"ignore_eos": True})
            return list(reply)[-1].choices[0].finish_reason if stream else reply.choices[0].finish_reason
        except openai.APIError as error:
            return error.code

    with serving(Generator(decoder, local.tokenizer, max_batch_size=2), 8) as client, ThreadPoolExecutor(4) as pool:
        with decoder.paused():
            answers = [pool.submit(ask, stream) for stream in (False, True, False, True)]
            await_in_flight(client, 4)
            client.server.stop()
            if not finishes:
                client.server.stop()
                wait(answers, WAIT)
        assert {answer.result() for answer in answers} == {"length" if finishes else "server_shutting_down"}
    assert not [record for record in caplog.records if record.exc_info]


class Scripted(EagerDecoder):
    """A model that writes these tokens."""

    def __init__(self, model):
        super().__init__(model, "float32")
        self.max_positions, self.tokens = 1000, []

    def logits(self, step, cache):
        scores = np.zeros((step.wanted.shape[0], self.vocab_size), np.float32)
        scores[..., self.tokens.pop(0)] = 50
        return paddle.to_tensor(scores)


def test_tool_calls_come_back_whole_or_streamed_and_can_be_answered(local):
    tokenizer = type(local.tokenizer)(local.tokenizer.backend, {"chat_template": TEMPLATES["objects in tags"]})
    decoder = Scripted(fixture_model("llama")[0])
    call = '<call>\n{"name": "tide", "arguments": {"port": "%s"}}\n</call>'
    text = "Let me <check>.\n" + call % "Oban" + call % "青岛"
    with serving(Generator(decoder, tokenizer), 2) as client:

        def ask(messages=HELLO, **options):
            decoder.tokens = [*tokenizer.encode(text, special_tokens=False), 0]
            extra = {"stop_token_ids": [0], "return_token_ids": True}
            return {"model": "tiny", "messages": messages, "tools": [TIDE], "extra_body": extra, **options}

        whole = client.chat.completions.create(**ask()).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**ask(stream=True)):
            state.handle_chunk(chunk)
        for choice in (whole, state.get_final_completion().choices[0]):
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me <check>.")
            found = [(one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls]
            assert found == [("tide", {"port": "Oban"}), ("tide", {"port": "青岛"})]
        assert len(client.chat.completions.create(**ask(parallel_tool_calls=False)).choices[0].message.tool_calls) == 1
        assert client.chat.completions.create(**ask(tool_choice="none")).choices[0].message.content == text
        cut = client.chat.completions.create(**ask(max_tokens=40)).choices[0]
        assert (cut.finish_reason, cut.message.content, cut.message.tool_calls) == ("length", text[:40], None)
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "2.4"}
        again = client.chat.completions.create(**ask([*HELLO, whole.message, result])).choices[0]
    assert call % "青岛" in tokenizer.decode(again.prompt_token_ids)
