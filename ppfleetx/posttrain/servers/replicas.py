"""The servers of one role, as all ranks use them: starting them, sharing out requests, and recovering from a loss."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from ppfleetx.checkpoint import is_checkpoint
from ppfleetx.config import Config
from ppfleetx.config.schema.posttrain import ServerKeys
from ppfleetx.core import Callback, Run
from ppfleetx.core.types import Task
from ppfleetx.distributed import topology
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import ConfigError, FleetXError, RunError
from ppfleetx.log import logger, notice
from ppfleetx.posttrain.servers.api import APIS, Api
from ppfleetx.posttrain.servers.client import Client, Lost, gave_up, pause_after
from ppfleetx.posttrain.servers.command import Purpose, server_command
from ppfleetx.posttrain.servers.process import ServerProcess
from ppfleetx.posttrain.servers.remote import remotes

T = TypeVar("T")
R = TypeVar("R")

_LOOPBACK = "127.0.0.1"
_ROLES = {
    "rollout": ("rollout engine", "Model.rollout"),
    "teacher": ("teacher", "Model.teacher_server"),
    "reward": ("reward model", "Model.reward.server"),
}


def logs_folder(config: Config) -> Path:
    return Path(config.Engine.save_load.output_dir).expanduser() / "servers"


def servable(source: str | None, key: str) -> str:
    """A folder or hub name, as a server takes it."""
    assert source is not None
    if is_checkpoint(source):
        raise ConfigError(f"{key}: a server cannot load a run. Write it with `ppfleetx convert {source} DEST --to hf`.")
    return os.path.expanduser(source)


class Closing(Callback):
    """Servers end with `fit`, `evaluate` or `predict`, and start again if another follows."""

    def __init__(self, servers: Replicas, close: Callable[[], None] | None = None) -> None:
        self._servers, self._close = servers, close or servers.close

    def on_start(self, engine: Run, task: Task) -> None:
        self._servers.received_signal = lambda: int(engine.requests.ballot()[2])

    def on_end(self, engine: Run, task: Task) -> None:
        self._close()


class Replicas:
    """All ranks build it and call `open`, `surviving` and `asking` together.

    The job's own servers listen on loopback, as they take new weights from anyone. So each machine has its own,
    unless Ray has placed them apart.
    """

    def __init__(self, purpose: Purpose, settings: ServerKeys, logs: Path, model: str | None = None) -> None:
        self.purpose, self._settings, self._logs, self._model = purpose, settings, logs, model
        self._role, self.key = _ROLES[purpose.role]
        self.are_own = settings.url is None
        for key in () if self.are_own else settings.changed(settings.for_own_server):
            notice(f"{self.key}.{key} has no effect on the running server at {self.key}.url.")
        world = topology.current().world
        machines = world.gather(
            (socket.gethostname(), os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0])
        )
        self.remotes = remotes(purpose.role)
        self._leader = machines.index(machines[world.rank]) if self.are_own and not self.remotes else 0
        self.leads = world.rank == self._leader
        """Whether this rank starts the servers that it uses, and gives them their orders."""
        # One that comes back may have other weights, so a rollout engine is never just asked again.
        self._asks_again = not self.are_own and purpose.role != "rollout"
        self.apis: list[Api] = []
        """Empty until `open`, and after a loss."""
        self._processes: list[ServerProcess] = []
        self.received_signal: Callable[[], int] = int
        """The number of one that asks this rank to stop, or 0."""

    def open(self, model: str | None = None) -> None:
        """Connect, unless that is done. `model` is what the job's own servers are to load."""
        if self.apis:
            return
        urls = self._settings.urls
        if self.are_own:
            started = all_or_none(lambda: self._start(model or self._model) if self.leads else [])
            urls = topology.current().world.gather(started)[self._leader]
        self.apis = all_or_none(lambda: [self._connect(url) for url in urls])

    def close(self) -> None:
        """It exchanges nothing with other ranks."""
        self.apis = []
        while self._processes:
            self._processes.pop().stop()

    def surviving(self, action: Callable[[], T]) -> T:
        """Do it again if a server is lost, with new servers if they are the job's own. `action` calls `open`."""
        attempt = 0
        while True:
            attempt += 1
            try:
                return action()
            except FleetXError as error:
                if not (error.on_all_ranks and all(topology.current().world.gather(isinstance(error, Lost)))):
                    raise
                name = self._name()
                ended = [process for process in self._processes if process.status is not None]
                fault = f"it ended, saying: {ended[0].last_words()}" if ended else str(error)
            self.close()
            # A scheduler that ends the job signals its servers too, and leaves no time to start others.
            stop = max(topology.current().world.gather(self.received_signal()))
            if stop or attempt > self._settings.retries:
                failure = gave_up(name, attempt, fault, self.key)
                if stop:
                    failure = RunError(f"{name} failed ({fault}) while the job was being stopped.")
                    failure.exit_status = 128 + stop
                failure.on_all_ranks = True
                raise failure
            verb = "Starting it" if self.are_own else "Asking"
            logger.warning("%s failed (%s). %s again in %g s.", name, fault, verb, pause_after(attempt))
            time.sleep(pause_after(attempt))

    def asking(self, requests: Callable[[], T]) -> T:
        """This rank's result, from servers whose weights never change. `requests` exchanges nothing with ranks."""

        def attempt() -> T:
            self.open()
            return all_or_none(requests)

        return self.surviving(attempt)

    def share_out(self, call: Callable[[Api, T], R], items: Sequence[T]) -> list[R]:
        """This rank's requests, some at a time, over the replicas in turn. The first failure ends the rest."""
        first, apis = topology.current().world.rank, self.apis
        return self._at_once(call, [(apis[(first + index) % len(apis)], item) for index, item in enumerate(items)])

    def each(self, call: Callable[[Api], R]) -> list[R]:
        """One request to every replica, from the rank that leads."""
        return self._at_once(lambda api, _: call(api), [(api, None) for api in self.apis if self.leads])

    def _at_once(self, call: Callable[[Api, T], R], requests: Sequence[tuple[Api, T]]) -> list[R]:
        pool, clients = ThreadPoolExecutor(self._settings.concurrency), [api.client for api in self.apis]
        try:
            futures = [pool.submit(call, *request) for request in requests]
            for done in as_completed(futures):
                done.result()
        finally:
            for client in clients:
                client.give_up.set()
            pool.shutdown(cancel_futures=True)
            for client in clients:
                client.give_up.clear()
        return [future.result() for future in futures]

    def _name(self) -> str:
        where = f"with its log in {self._logs}" if self.are_own else f"at {', '.join(self._settings.urls)}"
        return f"The {self._role} {where}"

    def client(self, url: str) -> Client:
        return Client(self._settings, url, role=self._role, key=self.key, retries=self._asks_again)

    def _connect(self, url: str) -> Api:
        api = APIS[self.purpose.engine](self.client(url))
        api.connect(self._settings.model)
        return api

    def _start(self, model: str | None) -> list[str]:
        assert model is not None
        settings, rank = self._settings, topology.current().world.rank
        self.close()
        try:
            addresses = [(one.host, one.port) for one in self.remotes]
            addresses = addresses or [(_LOOPBACK, port) for port in _free_ports(settings.replicas)]
            urls = [f"http://{host}:{port}" for host, port in addresses]
            self._logs.mkdir(parents=True, exist_ok=True)
            for replica, address in enumerate(addresses):
                command, variables = server_command(self.purpose, settings, model, *address)
                if self.remotes:
                    command, variables = self.remotes[replica].relayed(command, variables)
                log = self._logs / f"{self.purpose.role}-{rank}-{replica}.log"
                self._processes.append(ServerProcess(command, self._devices(replica) | variables, log))
            logger.info("Starting %s as the %s. Its log is %s.", self.purpose.engine, self._role, log)
            deadline = time.monotonic() + settings.start_timeout
            for url, process in zip(urls, self._processes, strict=True):
                self._await(self.client(url), process, deadline)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise RunError(f"The {self._role} cannot be started: {error}") from None
            raise
        return urls

    def _await(self, client: Client, process: ServerProcess, deadline: float) -> None:
        engine = self.purpose.engine
        while process.status is None:
            with contextlib.suppress(Lost):
                client.send_once("/health")
                return
            if self.received_signal():  # A start takes minutes, and the job has less to save in.
                raise Lost("it was still starting")
            if time.monotonic() > deadline:
                raise RunError(
                    f"{engine} did not start in time. Read {process.log}, or raise {self.key}.start_timeout."
                )
            time.sleep(0.1)
        raise RunError(
            f"{engine} ended while it was starting as the {self._role}, saying: {process.last_words()}. Read "
            f"{process.log}, and check {self.key}.python and args."
        )

    def _devices(self, replica: int) -> dict[str, str]:
        settings, size = self._settings, self._settings.tensor_parallel_size
        if self.remotes or (not self.purpose.gpu and settings.devices is None):
            return {}
        chosen = (settings.devices or range(settings.replicas * size))[replica * size :][:size]
        visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
        if visible and max(chosen) >= len(visible):
            raise ConfigError(
                f"The {self._role} needs GPU {max(chosen)}, and the job sees {len(visible)}. "
                f"Change {self.key}.devices, replicas or tensor_parallel_size."
            )
        return {"CUDA_VISIBLE_DEVICES": ",".join(visible[index] if visible else str(index) for index in chosen)}


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
