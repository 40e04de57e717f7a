"""Checkpoints without an engine: small ones whose every value follows from the step."""

import numpy as np

from ppfleetx.checkpoint import LearnerState, Snapshot, Store
from ppfleetx.distributed.slices import Box, LocalTensor, Slicing

WEIGHTS_FILE = "main.weights.00000.safetensors"
OPTIMIZER_FILE = "main.optimizer.00000.safetensors"


def values(step):
    return np.arange(35, dtype=np.float32).reshape(5, 7) + 100 * step


def whole(array):
    return LocalTensor(array, Slicing(array.shape))


def snapshot(step, **fields):
    learner = LearnerState({"w": whole(values(step))}, {"w/moment1": whole(-values(step))}, {"scale": 2.0})
    return Snapshot(**{"step": step, "epoch": 0, "learners": {"main": learner}, **fields})


def store(path, **settings):
    return Store({"output_dir": path, **settings})


def save(path, *snapshots, tag=None, **settings):
    """Save snapshots, or those of these steps, as one job. Returns the last one's folder."""
    job = store(path, **settings)
    try:
        return [job.save(snapshot(one) if isinstance(one, int) else one, tag) for one in snapshots][-1]
    finally:
        job.close()


def resume(path):
    """What a new job finds."""
    job = store(path)
    try:
        job.lock()
        return job.latest()
    finally:
        job.close()


def read_all(source):
    return {name: source.read(name, Box.whole(shape)) for name, shape in source.shapes().items()}


def assert_holds(checkpoint, step):
    assert checkpoint.step == step
    np.testing.assert_array_equal(read_all(checkpoint.weights())["w"], values(step))
    np.testing.assert_array_equal(read_all(checkpoint.optimizer())["w/moment1"], -values(step))


def names(path):
    return sorted(entry.name for entry in path.iterdir() if entry.name != ".lock")


def flip_bit(path, position=-1):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
