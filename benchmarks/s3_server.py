"""moto's S3 server on loopback, with one bucket."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from unittest import mock

from ppfleetx.cli.launch.rank import die_with_parent

BUCKET = "checkpoints"


@contextlib.contextmanager
def s3_server() -> Iterator[subprocess.Popen[bytes]]:
    """Meanwhile, S3 clients of this process and of its children know no other server and no real credentials."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    variables |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    command, parent = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], os.getpid()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        subprocess.Popen(command, preexec_fn=lambda: die_with_parent(parent), **quiet) as server,
    ):
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    raise RuntimeError(f"`{' '.join(command)}` failed. It needs: pip install 'moto[s3]' flask-cors")
                time.sleep(0.1)
            s3fs.S3FileSystem(skip_instance_cache=True).mkdir(BUCKET)
            yield server
        finally:
            server.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
