"""A stand-in for vLLM and SGLang: their routes and their known traps, over a Llama written in NumPy.

It imports nothing of ours, and reads Hugging Face's and PEFT's files. It draws tokens as our own generation does, so a
run on it must equal a run on the `local` engine. As a script, it takes either engine's command line.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np


def read_tensors(path):
    content = Path(path).read_bytes()
    start, tensors = 8 + int.from_bytes(content[:8], "little"), {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            raw = content[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
            values = np.frombuffer(raw, {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[entry["dtype"]])
            values = (values.astype("<u4") << 16).view("<f4") if entry["dtype"] == "BF16" else values
            tensors[name] = values.reshape(entry["shape"]).astype(np.float64)
    return tensors


def llama(config, weights, ids):
    """The last layer's output for each token."""
    size, length = config["head_dim"], len(ids)
    theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    angles = np.tile(np.arange(length)[:, None] / theta ** (np.arange(0, size, 2) / size), 2)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        return x * np.cos(angles) + np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1) * np.sin(angles)

    x = weights["model.embed_tokens.weight"][ids]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(length, -1, size).swapaxes(0, 1) for p in "qkv")
        k, v = (np.repeat(part, len(q) // len(part), 0) for part in (k, v))
        scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / size**0.5))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(length, -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    head = next(name for name in ("score", "lm_head", "model.embed_tokens") if f"{name}.weight" in weights)
    return linear(norm(x, "model.norm"), head)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


class Engine:
    def __init__(self, folder, kind="vllm"):
        self.kind, self.config = kind, json.loads(Path(folder, "config.json").read_text())
        self.context = self.config["max_position_embeddings"]
        self.weights = self.cached = self.first = read_tensors(Path(folder, "model.safetensors"))
        """`cached` answer, until the prefix cache is reset."""
        self.adapters, self.asleep, self.requests = {}, set(), []
        self.before = lambda route, body: None
        """May give a status and a body in place of the engine's."""

    def routes(self):
        return [route for route, _ in self.requests]

    def answer(self, route, body):
        self.requests.append((route, body))
        if (instead := self.before(route, body)) is not None:
            return instead
        parts = urlsplit(route)
        handler = getattr(self, f"on_{parts.path.rpartition('/')[2]}", None)
        try:
            return (404, {"detail": "Not Found"}) if handler is None else (200, handler(body or parse_qs(parts.query)))
        except AssertionError as error:
            return 400, {"error": {"message": str(error)}}

    def logprobs(self, ids, adapter):
        assert not self.asleep, "A real engine would hang."
        return log_softmax(llama(self.config, self.adapters[adapter] if adapter else self.cached, ids))

    def write(self, prompt, count, options, seed, adapter):
        assert count > 0 and len(prompt) + count <= self.context, "The context is too short."
        ids, rows, random = list(prompt), [], np.random.default_rng([seed or 0, 0])
        while len(rows) < count:
            rows.append(row := self.logprobs(ids, adapter)[-1])
            bounds = np.cumsum(np.exp(row / (options["temperature"] or 1)))
            drawn = np.searchsorted(bounds, random.random() * bounds[-1], side="right")
            ids.append(int(drawn if options["temperature"] else row.argmax()))
            if ids[-1] in options.get("stop_token_ids", ()):
                return ids[len(prompt) :], rows, "stop"
        return ids[len(prompt) :], rows, "length"

    def on_health(self, _):
        return {}

    def on_models(self, _):
        cards = [{"id": name, "parent": "mock", "max_model_len": None} for name in self.adapters]
        return {"data": [{"id": "mock", "owned_by": self.kind, "max_model_len": self.context}, *cards]}

    def on_load_lora_adapter(self, body):
        assert "weights" not in self.asleep
        config = json.loads(Path(body["lora_path"], "adapter_config.json").read_text())
        tensors, merged = read_tensors(Path(body["lora_path"], "adapter_model.safetensors")), dict(self.weights)
        for name in (name for name in tensors if "lora_A" in name):
            product = tensors[name.replace("lora_A", "lora_B")] @ tensors[name] * config["lora_alpha"] / config["r"]
            name = name.removeprefix("base_model.model.").replace(".lora_A", "")
            merged[name] = merged[name] + product
        self.adapters[body["lora_name"]] = merged

    def on_unload_lora_adapter(self, body):
        del self.adapters[body["lora_name"]]

    def on_classify(self, body):
        assert body.get("use_activation") is False or self.kind == "sglang"
        score = llama(self.config, self.weights, body.get("input") or body["input_ids"])[-1].tolist()
        return {"data": [{"probs": score}]} if self.kind == "vllm" else {"embedding": score}

    # vLLM

    def on_completions(self, body):
        adapter, prompt = None if body["model"] == "mock" else body["model"], body["prompt"]
        ids, rows, reason = self.write(prompt, body["max_tokens"], body, body.get("seed"), adapter)
        tops = [{f"token_id:{i}": row[i] for i in np.argsort(-row)[: body.get("logprobs", 0)]} for row in rows]
        logprobs = {"token_logprobs": [row[i] for row, i in zip(rows, ids, strict=True)], "top_logprobs": tops}
        choice = {"token_ids": ids, "logprobs": logprobs, "finish_reason": reason}
        if count := body.get("prompt_logprobs"):
            pairs = zip(self.logprobs(prompt, adapter), prompt[1:], strict=False)
            entries = [{str(i): {"logprob": row[i]} for i in (own, *np.argsort(-row)[:count])} for row, own in pairs]
            choice["prompt_logprobs"] = [None, *entries]
        return {"choices": [choice]}

    def on_collective_rpc(self, body):
        assert body["method"] == "reload_weights" and "weights" not in self.asleep
        self.weights = self.weights | read_tensors(Path(body["kwargs"]["weights_path"], "model.safetensors"))

    def on_reset_prefix_cache(self, _):
        self.cached = self.weights
        return {"success": True}

    def on_sleep(self, query):
        assert query["level"] == ["1"], "It would wake without weights."
        self.asleep = {"weights", "kv_cache"}

    def on_wake_up(self, query):
        self.asleep -= set(query.get("tags", self.asleep))

    def on_is_sleeping(self, _):
        return {"is_sleeping": bool(self.asleep)}

    # SGLang

    def on_generate(self, body):
        options, prompt, adapter = body["sampling_params"], body["input_ids"], body.get("lora_path")
        assert len(prompt) <= self.context - 6 and options.get("top_k") != 0
        ids, rows, reason = self.write(
            prompt, options["max_new_tokens"], options, options.get("sampling_seed"), adapter
        )
        scored = [[row[i], i, None] for row, i in zip(rows, ids, strict=True)]
        found = {"output_token_logprobs": scored, "finish_reason": {"type": reason}}
        if count := body.get("top_logprobs_num"):
            rows = self.logprobs(prompt, adapter)[:-1]
            own = [[row[i], i, None] for row, i in zip(rows, prompt[1:], strict=True)]
            found["input_token_logprobs"] = [[None, prompt[0], None], *own]
            tops = [[[row[i], int(i), None] for i in np.argsort(-row)[:count]] for row in rows]
            found["input_top_logprobs"] = [None, *tops]
        return {"meta_info": found}

    def on_update_weights_from_disk(self, body):
        assert "weights" not in self.asleep
        self.cached = self.weights = read_tensors(Path(body["model_path"], "model.safetensors"))

    def on_server_info(self, _):
        return {"enable_weights_cpu_backup": True}

    def on_release_memory_occupation(self, body):
        self.asleep |= set(body["tags"])

    on_resume_memory_occupation = on_wake_up


def listen(engine, port=0, host="127.0.0.1"):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            status, answer = engine.answer(self.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    return type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})((host, port), Handler)


@contextlib.contextmanager
def running(folder, kind="vllm"):
    """An `Engine` that is served in a thread, at its `url`."""
    with listen(engine := Engine(folder, kind)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        engine.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield engine
        finally:
            server.shutdown()


def as_python(folder):
    """A program to name as a server's `python`. Each start adds a line to `folder`/starts."""
    path = Path(folder, "python")
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "{Path(folder, "starts")}" "$@"\n')
    path.chmod(0o755)
    return str(path)


def starts(folder):
    return [json.loads(line) for line in Path(folder, "starts").read_text().splitlines()]


if __name__ == "__main__":
    _, record, _, module, _, model, *options = sys.argv
    if "--unknown" in options:
        sys.exit("error: unrecognized arguments: --unknown")
    worker = subprocess.Popen(["sleep", "600"])  # It outlives this process, as an engine's workers may.
    start = {"pids": [os.getpid(), worker.pid], "options": options, "devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with open(record, "a") as file:
        print(json.dumps(start), file=file)
    host, port = (options[options.index(flag) + 1] for flag in ("--host", "--port"))
    listen(Engine(model, module.partition(".")[0]), int(port), host).serve_forever()
