"""Choosing and preparing the device. Importing this module does not import Paddle."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import math
import os
import platform
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ppfleetx import log
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice

if TYPE_CHECKING:
    import numpy as np
    import paddle

# Read now because Paddle's import sets the variable to 1 where the user left it unset.
_THREADS_AT_IMPORT = os.environ.get("OMP_NUM_THREADS")
_PADDLE_CAME_FIRST = "paddle" in sys.modules
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

_CUDA_FLAGS = ("FLAGS_enable_cublas_tensor_op_math", "FLAGS_gemm_use_half_precision_compute_type")
"""PaddleFleetX's vision recipes set these, and other builds of Paddle do not know them."""


@functools.cache
def _private() -> Any:
    return importlib.import_module("ppfleetx.paddle_private")  # It imports Paddle.


@functools.cache
def processor() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo; empty on systems without one."""
    try:
        entry = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in entry.splitlines())}


def processor_has(feature: str) -> bool:
    return feature in processor().get("flags", "").split()


def _quota_cores(root: Path = Path("/sys/fs/cgroup")) -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
            if quota > 0:
                return quota / period
    return math.inf


def allowed_cores() -> int:
    """Physical cores within this process's affinity and its container's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(topology.format(cpu)).read_text() for cpu in allowed})
    except OSError:
        cores = len(allowed)
    return max(1, int(min(cores, _quota_cores())))


def _requested_threads() -> str | None:
    if not _PADDLE_CAME_FIRST:
        return _THREADS_AT_IMPORT if "paddle" in sys.modules else os.environ.get("OMP_NUM_THREADS")
    if _THREADS_AT_IMPORT != "1":
        return _THREADS_AT_IMPORT
    try:
        return "1" if b"OMP_NUM_THREADS=1" in Path("/proc/self/environ").read_bytes().split(b"\0") else None
    except OSError:
        return None


@functools.cache
def _local_ranks() -> int:
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def threads() -> int:
    """`OMP_NUM_THREADS` if the user set it, else this rank's share of the allowed cores."""
    requested = _requested_threads()
    if not requested:
        return max(1, allowed_cores() // _local_ranks())
    outermost = requested.split(",")[0].strip()
    if not outermost.isdigit() or int(outermost) < 1:
        raise ConfigError(f"OMP_NUM_THREADS is {requested!r}. Set it to a positive integer, or unset it.")
    return int(outermost)


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks, which would be mapped and faulted in again every step."""
    if platform.libc_ver()[0] == "glibc" and not {"MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"} & set(os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@functools.cache
def _tune_host() -> None:
    if processor().get("vendor_id") == "AuthenticAMD" and processor_has("avx2"):
        # Paddle's MKL otherwise takes a path four times slower on AMD.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    _keep_freed_memory()


def prepare_process() -> None:
    """Set up threads, MKL and the allocator. It may be called before or after Paddle's import, and again."""
    count = threads()
    _tune_host()
    if "paddle" in sys.modules:
        _private().core.set_num_threads(count)


def _accelerators() -> list[str]:
    import paddle

    found = list(paddle.device.get_all_custom_device_type() or [])
    if paddle.is_compiled_with_xpu() and paddle.device.xpu.device_count() > 0:
        found.insert(0, "xpu")
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0:
        found.insert(0, "gpu")
    return found


def select(name: str, flags: Mapping[str, Any] | None = None) -> str:
    """Make `name` Paddle's device and apply `Global.flags`. Returns the kind of device, such as "cpu" or "gpu"."""
    import paddle

    prepare_process()
    accelerators = _accelerators()
    name = name.lower()
    if name == "auto":
        name = accelerators[0] if accelerators else "cpu"
    kind = name.partition(":")[0]
    if kind != "cpu" and kind not in accelerators:
        cause = f"Paddle finds no {kind} device"
        if kind == "gpu" and not paddle.is_compiled_with_cuda():
            cause = "the installed Paddle is built without GPU support (paddlepaddle-gpu has it)"
        choices = ", ".join(["auto", "cpu", *accelerators])
        raise ConfigError(f"Global.device is {name!r}, but {cause}. Set Global.device to one of: {choices}.")
    for key, value in (flags or {}).items():
        if key in _CUDA_FLAGS and not paddle.is_compiled_with_cuda():
            log.notice(f"Global.flags.{key} has no effect: the installed Paddle is built without CUDA.")
            continue
        try:
            paddle.set_flags({key: value})
        except (ValueError, TypeError, RuntimeError) as error:
            raise ConfigError(f"Global.flags.{key}: Paddle refuses {value!r}. Check the name and type.") from error
    try:
        paddle.set_device(name)
    except ValueError as error:
        raise ConfigError(f"Global.device is {name!r}, which Paddle refuses: {error}") from error
    return kind


def is_cpu() -> bool:
    import paddle

    return paddle.get_device() == "cpu"


def is_gpu() -> bool:
    import paddle

    return bool(paddle.get_device().startswith("gpu"))


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """New tensors are made on the CPU meanwhile. Paddle has one device for all threads, so only the main may ask."""
    import paddle

    with contextlib.ExitStack() as stack:
        if not is_cpu():
            stack.callback(paddle.set_device, paddle.get_device())
            paddle.set_device("cpu")
        yield


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Turn TF32 off meanwhile. It rounds the factors of float32 matmuls and convolutions to 10 bits."""
    import paddle

    core = _private().core
    with contextlib.ExitStack() as stack:
        # Only CUDA builds have the switches, and the flags beside them came with 3.3.1.
        for library in ("cublas", "cudnn"):
            if switch := getattr(core, f"set_{library}_switch", None):
                stack.callback(switch, getattr(core, f"get_{library}_switch")())
                switch(False)
            flag = f"FLAGS_{library}_allow_tf32"
            with contextlib.suppress(ValueError):
                stack.callback(paddle.set_flags, paddle.get_flags(flag))
                paddle.set_flags({flag: False})
        yield


def synchronize() -> None:
    import paddle

    if not is_cpu():
        paddle.device.synchronize()


def accelerator_place() -> Any:
    """Where new tensors go; None if that is the CPU."""

    return None if is_cpu() else _private().current_place()


def _use_in_this_thread(place: Any) -> None:
    import paddle

    if isinstance(place, paddle.CUDAPlace):  # CUDA has a current device for each thread, which starts as the first.
        _private().core.set_cuda_current_device_id(place.get_device_id())


def mark_queue(place: Any) -> Callable[[], bool]:
    """A test of whether an accelerator has finished the work that is queued now. Any thread may ask, and none waits."""
    import paddle

    _use_in_this_thread(place)
    return paddle.device.current_stream(place).record_event().query


class _Blocks:
    """The bytes of `host_block`, which Paddle's counters do not see."""

    held = 0
    peak = 0
    """With Paddle's own tensors."""
    sizes: ClassVar[dict[int, tuple[Any, int]]] = {}

    @classmethod
    def release(cls, reference: Any) -> None:
        cls.held -= cls.sizes.pop(id(reference))[1]


def host_block(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """Memory for a large tensor on the host, from the start of a cache line.

    Paddle aligns its own to a page, for which glibc wants a hole that is a page larger. The hole of a freed tensor then
    never serves another of its size, and a sixth of the heap lies idle. NumPy's are exact, and get huge pages.
    """
    import numpy as np

    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + 64, np.uint8)
    reference = weakref.ref(block, _Blocks.release)
    _Blocks.sizes[id(reference)] = reference, size
    _Blocks.held += size
    _Blocks.peak = max(_Blocks.peak, _host_memory())
    return np.ndarray(shape, dtype, block, -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % 64)


def _host_memory() -> int:
    return int(_private().core.host_memory_stat_current_value("Allocated", 0)) + _Blocks.held


def allocated_memory() -> int:
    """The bytes that this process's tensors hold on the device."""
    import paddle

    return _host_memory() if is_cpu() else int(paddle.device.memory_allocated(paddle.get_device()))


def peak_memory() -> int:
    """The most bytes that this process's tensors have held on the device."""
    import paddle

    if is_cpu():
        return max(int(_private().core.host_memory_stat_peak_value("Allocated", 0)), _Blocks.peak, _host_memory())
    return int(paddle.device.max_memory_allocated(paddle.get_device()))  # On a custom device the default is number 0.


def available_memory() -> int | None:
    """The bytes that this rank can expect to use: a GPU's, or its share of what the host has free."""
    import paddle

    if not is_cpu():
        return int(paddle.device.cuda.get_device_properties().total_memory) if "gpu" in paddle.get_device() else None
    limits = []
    for path, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable:\s*(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
    ):
        with contextlib.suppress(OSError):
            limits += [int(count) * unit for count in re.findall(pattern, Path(path).read_text())]
    return min(limits) // _local_ranks() if limits else None


def host_array(tensor: paddle.Tensor) -> np.ndarray:
    """The tensor's values; on CPU a read-only view of its live memory. bfloat16 comes as its bits, in uint16."""
    import numpy as np
    import paddle

    if not tensor.place.is_cpu_place():
        return download(tensor)
    if tensor.dtype == paddle.bfloat16 or 0 in tensor.shape:
        return tensor.numpy()
    view = np.from_dlpack(tensor.detach())
    view.flags.writeable = False  # As it is anyway with Paddle 3.2 or an older NumPy.
    return view


def download(tensor: paddle.Tensor, pinned: bool = False) -> np.ndarray:
    """One copy of just these elements, `pinned` on a GPU. Of a view, `numpy()` copies all the memory behind it."""
    import numpy as np
    import paddle

    if 0 in tensor.shape:
        return tensor.numpy()
    tensor, copy = tensor.detach().contiguous(), None
    if pinned and tensor.place.is_gpu_place():
        try:
            copy = tensor.pin_memory()
        except MemoryError:
            notice("There is too little pinned memory, so copies from the GPU are slower.")
    if copy is None:
        copy = _private().copy_to(tensor, paddle.CPUPlace(), True)
    dtype = np.dtype("uint16" if copy.dtype == paddle.bfloat16 else _private().dtype_name(copy.dtype))
    memory: Any = (ctypes.c_char * (math.prod(copy.shape) * dtype.itemsize)).from_address(copy.data_ptr())
    memory.owner = copy
    return np.frombuffer(memory, dtype).reshape(copy.shape)


def to_tensor(values: Any, dtype: str | None = None) -> paddle.Tensor:
    """A copy on the device, in NumPy's type. `paddle.to_tensor` leaks 100 bytes a call, which adds up over a run."""
    import numpy as np
    import paddle

    array = np.asarray(values, dtype, order="C")
    if not (paddle.in_dynamic_mode() and array.size and array.dtype.kind in "bif" and array.dtype.isnative):
        return paddle.to_tensor(array)
    tensor = paddle.empty([0])
    _private().set_values(tensor, array)
    return tensor


def upload(values: np.ndarray | paddle.Tensor, place: Any) -> paddle.Tensor:
    """A copy on the accelerator `place`. Any thread may ask: unlike `to_tensor`, it frees the interpreter meanwhile."""
    import numpy as np
    import paddle

    _use_in_this_thread(place)
    if isinstance(values, paddle.Tensor):
        source = values.detach()
    elif values.size and values.dtype.kind in "bif" and values.dtype.isnative:
        source = paddle.empty([0])
        source.get_tensor().set(np.asarray(values, order="C"), paddle.CPUPlace(), True)  # Without a copy.
    else:
        source = paddle.to_tensor(np.asarray(values, order="C"), place="cpu")
    if isinstance(place, paddle.CUDAPlace) and source.place.is_cpu_place() and 0 not in source.shape:
        source = source.pin_memory()
    tensor = _private().copy_to(source, place, True)
    tensor.stop_gradient = getattr(values, "stop_gradient", True)
    return tensor


def assign(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Overwrite the tensor's memory, so that views of it and buffers fused with it see the values too."""
    import numpy as np
    import paddle

    if tuple(array.shape) != tuple(tensor.shape):
        raise ValueError(f"cannot assign values of shape {list(array.shape)} to a tensor of shape {tensor.shape}")
    if array.size == 0:
        return
    if _private().has_memory(tensor) and tensor.place.is_cpu_place() and tensor.is_contiguous():
        if tensor.dtype == paddle.bfloat16:
            values = paddle.to_tensor(array, place="cpu").cast("bfloat16").numpy()
        else:
            values = np.ascontiguousarray(array, host_array(tensor).dtype)
        ctypes.memmove(tensor.data_ptr(), values.ctypes.data, values.nbytes)
    elif _private().has_memory(tensor):
        with paddle.no_grad():
            tensor.detach()[...] = paddle.to_tensor(array, place=tensor.place).cast(tensor.dtype)
    else:
        _private().share_tensor_to(paddle.to_tensor(array).cast(tensor.dtype), tensor)


def describe() -> str:
    """One line for the log."""
    import paddle

    if is_cpu():
        name = processor().get("model name") or platform.machine()
        return f"cpu ({name}), {threads()} thread{'s' * (threads() != 1)}, Paddle {paddle.__version__}"
    name = f" ({paddle.device.cuda.get_device_name()})" if paddle.get_device().startswith("gpu") else ""
    return f"{paddle.get_device()}{name}, Paddle {paddle.__version__}"
