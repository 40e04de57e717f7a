"""Python runs this at start-up in every process that has the stand-in's variables."""

import os

if os.environ.get("STANDIN_CUDA") == "1":
    from tests.standin import cuda

    cuda.force()
