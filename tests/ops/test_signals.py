"""No signal changes a result, whichever thread runs a kernel and whichever thread the signal is for."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from ppfleetx import ops
from ppfleetx.config import resolve
from ppfleetx.generation import Generator, Sampling
from ppfleetx.models import build_module
from ppfleetx.ops.native.library import kernels

pytestmark = pytest.mark.skipif(kernels() is None, reason="needs the CPU kernels")

libc = ctypes.CDLL(None)
_TGKILL = 234


@contextlib.contextmanager
def signals_for_every_thread(number):
    done = threading.Event()

    def send():
        while not done.is_set():
            for thread in os.listdir("/proc/self/task"):
                libc.syscall(_TGKILL, os.getpid(), int(thread), number)
            time.sleep(0.0003)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()


def workloads():
    """oneDNN leaves the stack only in products whose inner size is above 252."""
    paddle.seed(0)
    x, weight, heads = paddle.randn([512, 768]), paddle.randn([768, 192]), paddle.randn([1, 192, 2, 256])
    x.stop_gradient = weight.stop_gradient = False
    sizes = {"vocab_size": 512, "hidden_size": 192, "num_layers": 2, "num_attention_heads": 6}
    config = resolve({"Global": {"device": "cpu"}, "Model": {"module": "GPTModule", **sizes}})
    generator = Generator(build_module(config).model)
    prompts = np.random.default_rng(0).integers(0, 512, (2, 100)).tolist()

    def training(dtype):
        with ops.autocast(dtype):
            y = ops.to_float32(ops.linear(x, weight))
        return [y.numpy(), *(gradient.numpy() for gradient in paddle.grad((y * y).sum(), [x, weight]))]

    def decoding():
        completions = generator.generate(prompts, Sampling(max_new_tokens=2, temperature=0, logprobs=0))
        return [[score.logprob for score in completion.logprobs] for completion in completions]

    def attention():
        return [ops.attention(heads, heads, heads).numpy()]

    return [lambda: training("float32"), lambda: training("bfloat16"), attention, decoding]


def check(work):
    expected, mask = work(), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        with signals_for_every_thread(number):
            for _ in range(4):
                for actual, right in zip(work(), expected, strict=True):
                    np.testing.assert_array_equal(actual, right)
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == mask


def main():
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    libc.signal(signal.SIGUSR2, libc.getpid)  # A C library's handler, which asks for no alternate stack.
    for work in workloads():
        check(work)
        with ThreadPoolExecutor(1) as pool:  # As a server that is embedded in another program runs its model.
            pool.submit(check, work).result()
    assert received
    print("unchanged")


@pytest.mark.parametrize("threads", [1, 2])
def test_signals_change_no_bit_and_still_reach_their_handler(threads):
    # In a process of its own: pytest's faulthandler gives the main thread an alternate stack, which hides the fault.
    variables = {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run([sys.executable, __file__], env=os.environ | variables, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"unchanged\n"), done.stderr.decode()


if __name__ == "__main__":
    main()
