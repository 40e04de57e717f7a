"""Python runs this as it starts, if this folder is on PYTHONPATH. So it reaches every rank, whoever launches it."""

import os
import re
import sys
import traceback
import types
from pathlib import Path


def _replace_gpu():
    import paddle

    from ppfleetx import device

    def renaming(choose):
        def choose_standin(device, *others):
            if isinstance(device, str):
                device = re.sub(r"(?i)^(gpu|cuda)(?=:|$)", os.environ["STANDIN_NAME"], device)
            return choose(device, *others)

        return choose_standin

    device.select = renaming(device.select)
    paddle.set_device = paddle.device.set_device = renaming(paddle.set_device)


def _force_cuda():
    # A user's project may have a `tests` package of its own, earlier on the path.
    tests = sys.modules["tests"] = types.ModuleType("tests")
    tests.__path__ = [str(Path(__file__).resolve().parents[2])]
    from tests.standin import cuda

    cuda.force()


try:
    for variable, change in (("STANDIN_REPLACES_GPU", _replace_gpu), ("STANDIN_CUDA", _force_cuda)):
        if os.environ.get(variable) == "1":
            import ppfleetx.device

            ppfleetx.device.prepare_process()  # Before Paddle's import, as the commands do.
            change()
except Exception:  # Python would go on without the change.
    traceback.print_exc()
    os._exit(1)
