"""Distillation from a served teacher, on loopback."""

import contextlib
import json
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

pytest.importorskip("fastapi")

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.config.schema.posttrain import TeacherServerKeys
from ppfleetx.core import Callback
from ppfleetx.errors import ConfigError, RunError
from ppfleetx.posttrain.servers import client
from tests.support.distilling import distill_config, served_teacher, write_rows
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, train


@pytest.fixture(scope="module")
def url():
    with served_teacher() as address:
        yield address


pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Its first row fills the teacher's context, and its second has no response."""
    random, rows = np.random.default_rng(0), []
    for length, answer in [(64, 3), (5, 0), (6, 2), (9, 8), (4, 1), (7, 3), (11, 4), (3, 2), (5, 4), (8, 2)]:
        ids = random.integers(0, 256, length).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (length - answer) + ids[length - answer :]})
    path = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)
    return {"name": "JsonlDataset", "path": path, "packing": True}


def served_config(folder, dataset, url, top_k=5, server=(), **options):
    teacher = {"Model__teacher": None, "Model__teacher_server": {"url": url, "retries": 2, **dict(server)}}
    return distill_config(folder, dataset, Model__teacher_top_k=top_k, **teacher, **options)


@contextlib.contextmanager
def relay(url, change):
    """A server in front of ours. `change(request, answer)` gives a status and a body, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
                connection.request(self.command, self.path, body)
                answer = json.load(connection.getresponse())
            if changed := change(json.loads(body or "{}"), answer):
                self.send_response(changed[0])
                self.end_headers()
                self.wfile.write(json.dumps(changed[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/"
        finally:
            server.shutdown()


def assert_alike(run, other):
    assert run.column("loss") == pytest.approx(other.column("loss"), rel=1e-4)
    for name, weight in other.weights.items():
        np.testing.assert_allclose(run.weights[name], weight, atol=1e-5, err_msg=name)


@pytest.fixture(scope="module")
def local(tmp_path_factory, dataset):
    return train(distill_config(tmp_path_factory.mktemp("local"), dataset, Model__teacher_top_k=5))


def test_all_tokens_from_the_server_are_the_whole_local_teacher(tmp_path, dataset, url):
    options = {"Model__divergence": "jsd", "Model__temperature": 2, "Engine__max_steps": 1}
    served = train(served_config(tmp_path / "served", dataset, url, 257, **options))
    assert_alike(served, train(distill_config(tmp_path / "local", dataset, **options)))


def test_a_served_teacher_follows_samples_after_its_own_prompt(tmp_path, url):
    rows = [{"prompt": f"{n}=", "teacher_prompt": f"{'!' * n}{n}=", "response": "x"} for n in range(4)]
    dataset = {"name": "DistillDataset", "path": write_rows(tmp_path / "rows.jsonl", rows), "packing": True}
    options = {"Model__sampled_share": 0.5, "Model__rollout": {"max_new_tokens": 3}}
    served = train(served_config(tmp_path / "served", dataset, url, **options))
    assert_alike(served, train(distill_config(tmp_path / "local", dataset, Model__teacher_top_k=5, **options)))


def test_passing_faults_change_nothing(tmp_path, dataset, url, local):
    seen = []

    def third_time_lucky(request, answer):
        seen.append(request)
        for card in answer.get("data", []):  # As in vLLM.
            del card["vocab_size"], card["max_logprobs"]
        return [None, (503, {"error": {"message": "Busy."}}), (200, answer)][(seen.count(request) - 1) % 3]

    with relay(url, third_time_lucky) as flaky:
        assert_alike(train(served_config(tmp_path, dataset, flaky)), local)


@pytest.mark.parametrize("eval_freq", [0, 1], ids=["in an update", "in an evaluation"])
def test_a_teacher_that_stays_away_ends_the_run_with_a_checkpoint(tmp_path, dataset, url, local, eval_freq):
    away = threading.Event()

    class Leave(Callback):
        def on_step_end(self, engine, step):
            away.set()

    with relay(url, lambda _, answer: None if away.is_set() else (200, answer)) as address:
        config = served_config(tmp_path, dataset, address, Engine__eval_freq=eval_freq)
        with pytest.raises(RunError, match=f"The teacher at {address} gave no answer in 3 attempts"):
            train(config, [Leave()])
        open_checkpoint(tmp_path).verify()
        away.clear()
        resumed = train(config)
    resumed.records[:0] = read_metrics(tmp_path)[:1]
    assert_alike(resumed, local)
    assert [record["step"] for record in read_metrics(tmp_path, "eval")] == [1, 2] * eval_freq


def in_layouts(folder, dataset, url, failing):
    layouts = [{}, {"mp_degree": 2}, {"pp_degree": 2}, {"cp_degree": 2}]
    runs = [train(served_config(folder / str(n), dataset, url, Distributed=one)) for n, one in enumerate(layouts)]
    with pytest.raises(RunError, match="gave no answer in 1 attempt "):
        train(served_config(folder / "failed", dataset, failing, server={"retries": 0}))
    return runs


def test_layouts_agree_and_one_ranks_failure_saves_all(tmp_path, dataset, url, local):
    # Only the first rank has a row of 8 tokens, in the second step.
    with relay(url, lambda request, answer: None if len(request.get("prompt", ())) == 8 else (200, answer)) as failing:
        runs = run_ranks(in_layouts, 2, tmp_path, dataset, url, failing, timeout=300)[0]
    for run in runs:
        assert_alike(run, local)
    assert open_checkpoint(tmp_path / "failed").step == 1


def test_the_server_is_asked_for_its_limit_name_and_key_at_the_start(tmp_path, dataset, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "a key")
    key = {"api_key_env": "TEACHER_KEY"}
    with served_teacher(max_logprobs=4, api_key="a key") as url:
        with pytest.raises(ConfigError, match=r"teacher_top_k=5 failed.*greater than max allowed: 4"):
            train(served_config(tmp_path, dataset, url, server=key))
        with pytest.raises(ConfigError, match=r"serves \['tiny'\]"):
            train(served_config(tmp_path, dataset, url, server={**key, "model": "large"}))
        with pytest.raises(RunError, match=r"status 401.*api_key_env"):
            train(served_config(tmp_path, dataset, url))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"vocab_size": 257', '"vocab_size": 200', "knows 200 tokens, and the student 257"),
        ('"decoded_token": "', '"decoded_token": "x', "has another vocabulary: token"),
        ("prompt_logprobs", "other", "did not give one entry of prompt_logprobs"),
        ('"logprob": -', '"logprob": ', "did not give token ids with log-probabilities"),
    ],
)
def test_another_kind_of_server_is_refused(tmp_path, dataset, url, old, new, words):
    def rewrite(_, answer):
        return 200, json.loads(json.dumps(answer).replace(old, new))

    with relay(url, rewrite) as other, pytest.raises((ConfigError, RunError), match=words):
        train(served_config(tmp_path, dataset, other))


def test_a_redirect_is_refused_and_the_key_stays_out_of_the_message(monkeypatch):
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    monkeypatch.setenv("TEACHER_KEY", "secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        settings = TeacherServerKeys(url=f"http://127.0.0.1:{server.server_port}/é/", api_key_env="TEACHER_KEY")
        try:
            with pytest.raises(client.Refused, match="status 307") as refusal:
                client.Client(settings).ask("models")
        finally:
            server.shutdown()
    assert seen == [("/%C3%A9/v1/models", "Bearer secret")] and "secret" not in str(refusal.value)
