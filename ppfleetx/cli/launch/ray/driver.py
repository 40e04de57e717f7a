"""Reserving a job's bundles, watching its workers, and starting again when a node is lost."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ppfleetx.cli.launch.launcher import Job
from ppfleetx.cli.launch.ray import placement, relay
from ppfleetx.cli.launch.ray.placement import Group, Site
from ppfleetx.cli.launch.ray.worker import Worker
from ppfleetx.config import Config
from ppfleetx.distributed.failure import LOCK_WAIT_VARIABLE, Failure
from ppfleetx.errors import FleetXError, RunError, Stopped, UserError
from ppfleetx.log import logger
from ppfleetx.posttrain.servers.remote import REMOTES_VARIABLE, Remote

_GLANCE_SECONDS, _QUIET_SECONDS = 0.2, 5.0
# Longer than Ray takes to declare a silent node dead.
_CLOSE_SECONDS = 120.0


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address or None, include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, RuntimeError, RayError) as error:
        raise UserError(f"Ray cannot be {'reached' if address else 'reached or started'}: {error}") from None
    signal.signal(signal.SIGTERM, handler)  # Ray takes it over.
    try:
        yield
    finally:
        ray.shutdown()


@dataclass
class _Bundle:
    role: str
    name: str
    worker: Any
    site: Site | None = None
    ranks: Sequence[int] = ()
    asked: Any = None
    """The call that is under way. A node that is down answers none until Ray gives it up."""
    is_lost: bool = False


class RayJob(Job):
    def __init__(self, argv: Sequence[str], config: Config, variables: Mapping[str, str]) -> None:
        self._argv, self._variables, self._keys = argv, variables, placement.settings(config)
        self._saving, device = config.Engine.save_load, config.Global.device
        self._groups = placement.groups(config, device == "gpu" or (device == "auto" and _has_gpus()))
        super().__init__(self._groups[0].bundles * self._groups[0].devices)
        self.deadline = time.monotonic() + (config.Engine.time_limit or math.inf)
        self._needs = "The job needs " + " and ".join(map(str, self._groups))
        self._losses = 0
        self._unsent: list[int] = []
        self._reset()
        if (reason := self._shortage()) and not self._keys.autoscaling:
            raise UserError(
                f"{self._needs}: {reason}. Add nodes or ask for less. If the cluster grows on demand, set "
                "Distributed.ray.autoscaling."
            )

    def run(self, stop_at: float) -> Failure | None:
        while True:
            self._reset()
            ended: dict[int, int] = {}
            with self._placed():
                if self._loss is None:
                    ended = self._watch(self.deadline)  # Waiting for resources counts too.
            if self._loss is None or (len(ended) == self._size and not any(ended.values())):
                return self._first_failure(ended, self._reports)
            limit = self._keys.node_restarts
            if self.signal_number or time.monotonic() > self.deadline:
                raise RunError(f"{self._loss} The job was being stopped, so it does not start again.")
            if self._saving.resume == "never":
                raise RunError(f"{self._loss} Engine.save_load.resume: never forbids starting again.")
            if self._losses == limit:
                raise RunError(f"{self._loss} Run the same command again, or raise Distributed.ray.node_restarts.")
            self._losses += 1
            logger.warning("%s Starting the job again (restart %d of %d).", self._loss, self._losses, limit)

    def _reset(self) -> None:
        self._bundles: list[_Bundle] = []
        self._codes: dict[int, int | None] = {}
        self._reports: dict[int, Failure] = {}
        self._loss: str | None = None
        self._give_up_at = math.inf
        self._unsent.clear()

    @contextlib.contextmanager
    def _placed(self) -> Iterator[None]:
        """All bundles are reserved at once, so that two jobs cannot each hold half of what the other needs."""
        wanted = [group for group in self._groups for _ in range(group.bundles)]
        reserved = ray.util.placement_group([group.bundle for group in wanted], strategy="PACK")
        try:
            self._await(reserved.ready())
            self._bundles = [self._occupy(reserved, index, group) for index, group in enumerate(wanted)]
            for bundle in self._bundles:
                self._await(bundle.asked)
                bundle.site = self._answer(bundle)
            if self._loss is None:
                self._start()
            yield
        finally:
            self._close()
            ray.util.remove_placement_group(reserved)

    def _occupy(self, reserved: Any, index: int, group: Group) -> _Bundle:
        name, cpus, gpus = f"{group.role}-{secrets.token_hex(4)}", group.bundle["CPU"], group.bundle.get("GPU", 0)
        strategy = PlacementGroupSchedulingStrategy(reserved, index)
        actor = ray.remote(Worker).options(name=name, num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy)
        worker = actor.remote(os.getcwd(), {"OMP_NUM_THREADS": str(int(cpus) // group.devices), **self._variables})
        return _Bundle(group.role, name, worker, asked=worker.site.remote(group.devices))

    def _await(self, reference: Any) -> None:
        started, has_told = time.monotonic(), False
        while not ray.wait([reference], timeout=_GLANCE_SECONDS)[0]:
            waited = time.monotonic() - started
            if self.signal_number or time.monotonic() > self.deadline:
                raise Stopped(self.signal_number or signal.SIGTERM)
            if waited > self._keys.timeout:
                raise RunError(
                    f"Ray has not placed the job in {self._keys.timeout:g} s. {self._needs}: {self._obstacle()}. "
                    "Free or add nodes and run the same command again, or raise Distributed.ray.timeout."
                )
            if waited > _QUIET_SECONDS and not has_told and not self._bundles:
                logger.warning("Waiting up to %g s. %s: %s.", self._keys.timeout, self._needs, self._obstacle())
                has_told = True

    def _shortage(self) -> str | None:
        return placement.shortage(self._groups, [node["Resources"] for node in ray.nodes() if node["Alive"]])

    def _obstacle(self) -> str:
        if self._bundles:
            return "they are reserved, but a worker does not start"
        free = ray.available_resources()
        names = {name: free.get(name, 0) for group in self._groups for name in group.bundle}
        return self._shortage() or f"free now are {placement.in_words(names)}"

    def _start(self) -> None:
        context = ray.get_runtime_context()
        command = [sys.executable, "-m", relay.MODULE, context.gcs_address, context.namespace]
        sites: dict[str, list[Site]] = {}
        remotes: dict[str, list[Remote]] = {}
        for bundle in self._bundles:
            site = bundle.site
            assert site is not None
            sites.setdefault(bundle.role, []).append(site)
            if bundle.role != "trainer":
                remotes.setdefault(bundle.role, []).append(Remote(site.host, site.ports[0], [*command, bundle.name]))
        for group in self._groups:
            hosts = ", ".join(dict.fromkeys(site.host for site in sites[group.role]))
            logger.info("Ray has placed %s on %s.", group, hosts)
        shared = {
            REMOTES_VARIABLE: json.dumps(remotes),
            LOCK_WAIT_VARIABLE: str(self._keys.timeout if self._losses else 0),
        }
        for bundle, ranks in zip(self._bundles, placement.rank_variables(sites["trainer"]), strict=False):
            environments = {number: own | shared for number, own in ranks.items()}
            bundle.ranks = list(ranks)
            bundle.asked = bundle.worker.start.remote(["-m", "ppfleetx", *self._argv], environments)

    def _poll(self) -> dict[int, int | None]:
        while self._unsent:
            number = self._unsent.pop()
            for bundle in self._bundles:
                if bundle.ranks:
                    bundle.worker.send.remote(number)
        for bundle in self._bundles:
            if bundle.asked is not None and ray.wait([bundle.asked], timeout=0)[0]:
                self._take_news(bundle)
            if bundle.asked is None and not bundle.is_lost:
                # A server's output is for its relay to read.
                bundle.asked = bundle.worker.poll.remote() if bundle.ranks else bundle.worker.idle.remote()
        return self._codes if time.monotonic() < self._give_up_at else dict.fromkeys(range(self._size), -signal.SIGKILL)

    def _send(self, number: int) -> None:
        self._unsent.append(number)  # Ray must not be called from a signal handler.

    def _take_news(self, bundle: _Bundle) -> None:
        if (news := self._answer(bundle)) is not None and bundle.ranks:
            news.relay_output()
            self._codes |= news.codes
            self._reports |= news.reports

    def _answer(self, bundle: _Bundle) -> Any:
        asked, bundle.asked = bundle.asked, None
        try:
            return ray.get(asked, timeout=_CLOSE_SECONDS)
        except RayTaskError as error:
            if isinstance(error.cause, FleetXError):
                raise error.cause from None
            raise RunError(f"The {bundle.role}'s worker failed: {error.cause!r}") from None
        except RayError as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[-1].strip()
            if getattr(error, "actor_init_failed", False):
                raise UserError(f"A worker cannot start ({reason}). Install this ppfleetx on every node.") from None
            if isinstance(error, ActorUnavailableError):
                reason = "its connection has closed"
            where = f" on {bundle.site.host}" if bundle.site else ""
            if self._loss is None:
                self._loss = f"Ray has lost the {bundle.role}'s worker{where} ({reason[:300].rstrip('.')})."
                if not bundle.ranks:  # The trainer is whole, and can save first.
                    self._send(signal.SIGTERM)
                    self._give_up_at = time.monotonic() + self._keys.timeout
            bundle.is_lost = True
            self._codes |= dict.fromkeys(bundle.ranks, -signal.SIGKILL)
            return None

    def _close(self) -> None:
        """Every worker must answer once more: a rank may have seen a node go before Ray has."""
        standing = [bundle for bundle in self._bundles if bundle.site is not None and not bundle.is_lost]
        closing = [bundle.worker.close.remote(gently=not bundle.ranks) for bundle in standing]
        for bundle, last in zip(standing, closing, strict=True):
            if bundle.asked is not None:
                self._take_news(bundle)
            if not bundle.is_lost:
                bundle.asked = last
                self._take_news(bundle)


def _has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))
