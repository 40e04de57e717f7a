"""Distillation between the tiny reference models, and its loss in float64."""

import contextlib
import functools
import json
import socket
import threading

import numpy as np
import paddle

from ppfleetx.models.loading import load_language_model
from tests.support.runs import FIXTURES, tiny_config

STUDENT, TEACHER = FIXTURES / "gpt2" / "model", FIXTURES / "llama" / "model"


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def divergences(student, teacher, name="forward_kl", beta=0.5, temperature=1.0, top_k=None):
    """One for each row of logits."""
    found = []
    for ours, theirs in zip(log_softmax(student), log_softmax(teacher), strict=True):
        kept = [token for token in np.argsort(-theirs)[:top_k] if token < len(ours)]
        sides = [side[kept] for side in (ours, theirs)]
        if top_k is not None:
            sides = [np.append(side, np.log(1 - np.exp(side).sum() + 1e-6)) for side in sides]
        log_q, log_p = (log_softmax(side / temperature) for side in sides)
        log_m = np.logaddexp(np.log(beta) + log_p, np.log(1 - beta) + log_q)
        choices = {"forward_kl": kl(log_p, log_q), "reverse_kl": kl(log_q, log_p)}
        found.append(choices.get(name, beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)))
    return np.array(found)


def kl(log_a, log_b):
    return np.exp(log_a) @ (log_a - log_b)


@functools.cache
def model_in(folder):
    return load_language_model(folder)


def response_logits(folder, ids, response):
    """One row alone, without padding: the logits that predict its marked tokens."""
    with paddle.no_grad():
        logits = model_in(folder)[0](paddle.to_tensor([ids]))[0].numpy().astype(np.float64)
    return logits[[position - 1 for position in range(1, len(ids)) if response[position]]]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def distill_config(output_dir, dataset, **overrides):
    recipe = {
        "Model__module": "DistillModule",
        "Model__teacher": {"pretrained": str(TEACHER)},
        "Engine__max_steps": 2,
        "Global__micro_batch_size": 2,
        "Data": {mode: {"dataset": dict(dataset), "sampler": {"shuffle": False}} for mode in ("Train", "Eval", "Test")},
    }
    return tiny_config(output_dir, **{**recipe, **overrides})


@contextlib.contextmanager
def served_teacher(max_logprobs=257, api_key=None):
    """The address of `ppfleetx serve`'s server, in a thread."""
    from ppfleetx.generation import Generator
    from ppfleetx.serving.app import Settings
    from ppfleetx.serving.server import Server

    server = Server(Generator(*load_language_model(TEACHER)), Settings("tiny", api_key, max_logprobs, 20_000), 64)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=(listener,), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.stop()
            thread.join(60)
