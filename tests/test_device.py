import os
import subprocess
import sys

import numpy as np
import paddle
import pytest

from ppfleetx import device
from ppfleetx.errors import ConfigError


def threads_in_new_process(prelude="", **variables):
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"} | variables
    script = f"{prelude}\nfrom ppfleetx import device; device.prepare_process(); print(device.threads())"
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=100)


def test_threads_are_shared_among_ranks_unless_the_user_chose():
    assert int(threads_in_new_process().stdout) == device.allowed_cores()
    assert int(threads_in_new_process(PADDLE_LOCAL_SIZE="2").stdout) == max(1, device.allowed_cores() // 2)
    assert int(threads_in_new_process(OMP_NUM_THREADS="3", PADDLE_LOCAL_SIZE="2").stdout) == 3
    assert "positive integer" in threads_in_new_process(OMP_NUM_THREADS="many").stderr


def test_paddles_default_of_one_thread_is_not_taken_for_the_users():
    assert int(threads_in_new_process("import paddle").stdout) == device.allowed_cores()


def test_importing_the_module_leaves_paddle_out():
    script = "import sys, ppfleetx.device; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == 0


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu.max": "max 100000\n"}, np.inf),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, np.inf),
    ],
)
def test_a_containers_quota_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert device._quota_cores(tmp_path) == cores


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="needs a Paddle without GPU support")
def test_select():
    assert device.select("auto") == "cpu" and device.is_cpu()
    with pytest.raises(ConfigError, match="without GPU support"):
        device.select("gpu")
    with pytest.raises(ConfigError, match="finds no tpu"):
        device.select("tpu")
    with pytest.raises(ConfigError, match=r"Global\.flags\.FLAGS_unheard_of"):
        device.select("cpu", {"FLAGS_unheard_of": 1})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_assign_writes_in_place(dtype):
    whole = paddle.zeros([6], dtype)
    device.assign(whole[2:4], np.array([1.0, 2.0]))
    assert whole.cast("float32").tolist() == [0, 0, 1, 2, 0, 0]
    with pytest.raises(ValueError, match="shape"):
        device.assign(whole, np.zeros(5))


def test_host_array_is_a_view():
    tensor = paddle.zeros([3])
    view = device.host_array(tensor)
    tensor.add_(paddle.ones([3]))
    assert view.tolist() == [1, 1, 1]
