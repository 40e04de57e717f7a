"""Distillation between the tiny reference models, and its loss in float64."""

import contextlib
import functools
import json
import socket
import threading

import numpy as np
import paddle

from ppfleetx.models.hf.loading import load_language_model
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


ON_POLICY = {
    "Model__sampled_share": 0.5,
    "Model__divergence": "reverse_kl",
    "Model__rollout": {"max_new_tokens": 3, "scheduler": "follow_ups", "max_turns": 2, "plot_every": 1},
}


def id_rows():
    """Rows 3 and 4, a whole micro-batch, have no response. Lengths are odd, and the last batch is short."""
    random, rows = np.random.default_rng(0), []
    for length, answer in [(13, 5), (6, 2), (5, 0), (1, 0), (9, 8), (4, 1), (7, 0), (11, 4), (15, 6), (2, 1), (3, 1)]:
        ids, hint = (random.integers(0, 256, size).tolist() for size in (length, length % 4))
        labels = [-100] * (length - answer) + ids[length - answer :]
        theirs = {"teacher_input_ids": hint + ids, "teacher_labels": [-100] * len(hint) + labels}
        rows.append({"input_ids": ids, "labels": labels, **theirs})
    return rows


def datasets(folder):
    ids = write_rows(folder / "ids.jsonl", id_rows())
    texts = [
        {
            "prompt": f"{n}+{n}=",
            "teacher_prompt": f"{'!' * n} {n}+{n}=",
            "response": str(2 * n),
            "follow_ups": ["Sure?"],
        }
        for n in range(11)
    ]
    return {
        "plain": {"name": "JsonlDataset", "path": ids},
        "packed": {"name": "JsonlDataset", "path": ids, "packing": True, "max_seq_len": 21},
        "privileged": {"name": "DistillDataset", "path": ids},
        "privileged packed": {"name": "DistillDataset", "path": ids, "packing": True},
        "text": {"name": "DistillDataset", "path": write_rows(folder / "text.jsonl", texts), "packing": True},
    }


def expected_rows(teacher, prefix, *case, **options):
    found = []
    for row in id_rows():
        ours, theirs = (
            response_logits(model, row[f"{side}input_ids"], np.array(row[f"{side}labels"]) >= 0)
            for model, side in ((STUDENT, ""), (teacher, prefix))
        )
        found.append(divergences(ours, theirs, *case, **options))
    return found


def assert_same(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], err_msg=name, **tolerance)


@contextlib.contextmanager
def served_teacher(max_logprobs=257, api_key=None):
    """The address of `ppfleetx serve`'s server, in a thread."""
    from ppfleetx.generation import Generator
    from ppfleetx.serving.server import Server, Settings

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
