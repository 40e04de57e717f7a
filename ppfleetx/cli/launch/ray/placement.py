"""What a job asks of Ray, and each rank's place in what it gets. This file does not import Ray."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ppfleetx.cli.launch.launcher import master_variables
from ppfleetx.config import Config, axes, fleetx
from ppfleetx.config.derived import value_at
from ppfleetx.config.loading import read_config
from ppfleetx.config.messages import check
from ppfleetx.config.schema.engine import DistributedKeys, RayGroupKeys, RayKeys, RayServerKeys
from ppfleetx.config.schema.posttrain import SERVER_ENGINES, ServerKeys
from ppfleetx.errors import ConfigError

Resources = dict[str, float]

_SERVER_KEYS = {"rollout": "Model.rollout", "teacher": "Model.teacher_server", "reward": "Model.reward.server"}
_PASSED = ("PPFLEETX_", "FLAGS_", "NCCL_", "HF_", "WANDB_", "MLFLOW_", "OMP_NUM_THREADS", "DO_NOT_TRACK")


class Group(NamedTuple):
    """Equal bundles, each of which must fit on one node: some of the trainer's ranks, or one replica of a server."""

    role: str
    bundles: int
    devices: int
    """In each bundle."""
    bundle: Resources

    def __str__(self) -> str:
        return f"{self.bundles} x ({in_words(self.bundle)}) for the {self.role}"


class Site(NamedTuple):
    """Where Ray has put a bundle."""

    node: str
    host: str
    gpus: list[str]
    ports: list[int]
    """A free one for each device."""


def settings(config: Config) -> RayKeys:
    return RayKeys.model_validate(config.Distributed.ray or {})


def fewest_ranks(name: str, overrides: Iterable[str]) -> int:
    """The product of the degrees that are written."""
    written = read_config(name, overrides).values
    try:
        fleetx.translate(written)
        layout = check(DistributedKeys, written.get("Distributed"), "Distributed")
    except ConfigError:
        return 1  # Resolving the config says the same, with the line.
    return math.prod(axes.rank_factors({"Distributed": layout.model_dump()}).values())


def groups(config: Config, gpu: bool) -> list[Group]:
    """The trainer's, and then those of the servers that have devices of their own."""
    if config.Global.device not in ("auto", "cpu", "gpu"):
        raise ConfigError(f"Global.device is {config.Global.device}, but --ray places only on auto, cpu or gpu.")
    keys, ranks = settings(config), math.prod(axes.rank_factors(config).values())
    found, shared = [], 1
    for role, key in _SERVER_KEYS.items():
        place, server = getattr(keys, role), _own_server(config, key)
        if place.apart:
            if server is None:
                raise ConfigError(
                    f"Distributed.ray.{role}.apart places a server that the job starts, and {key} names none. "
                    f"Give {key} the engine vllm or sglang and no url, or turn apart off."
                )
            if server.devices is not None:
                raise ConfigError(f"{key}.devices cannot be set with Distributed.ray.{role}.apart: Ray chooses them.")
            found.append(_group(role, server.replicas, server.tensor_parallel_size, place, gpu))
        elif place != RayServerKeys():
            raise ConfigError(f"Distributed.ray.{role} has cpus or resources, which need apart: true beside them.")
        elif server is not None and gpu:
            needed = 1 + max(server.devices or [server.replicas * server.tensor_parallel_size - 1])
            if needed > ranks:
                raise ConfigError(
                    f"{key} needs {needed} of the trainer's GPUs on a node, and the trainer has {ranks}. "
                    f"Set Distributed.ray.{role}.apart, or raise --nproc."
                )
            shared = max(shared, needed)
    # A tensor-parallel group of GPUs stays on one node, and each node has enough for the servers that share them.
    step = config.Distributed.mp_degree if gpu else 1
    size = next(size for size in range(step, ranks + 1, step) if size >= shared and ranks % size == 0)
    return [_group("trainer", ranks // size, size, keys.trainer, gpu), *found]


def _own_server(config: Config, key: str) -> ServerKeys | None:
    values = value_at(config, key)
    if not isinstance(values, Mapping) or values.get("url") is not None:
        return None
    if key == "Model.rollout" and values.get("engine") not in SERVER_ENGINES:
        return None
    return check(ServerKeys, {name: values[name] for name in ServerKeys.model_fields if name in values}, key)


def _group(role: str, bundles: int, devices: int, keys: RayGroupKeys, gpu: bool) -> Group:
    if taken := keys.resources.keys() & {"CPU", "GPU"}:
        raise ConfigError(f"Distributed.ray.{role}.resources cannot hold {min(taken)}, which follows from other keys.")
    each = {"CPU": keys.cpus, **({"GPU": 1} if gpu else {}), **keys.resources}
    return Group(role, bundles, devices, {name: amount * devices for name, amount in each.items()})


def in_words(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())


def shortage(wanted: Sequence[Group], nodes: Sequence[Resources]) -> str | None:
    """Why these nodes cannot hold the job even when they are idle, where counting tells."""
    needed: Resources = {}
    for group in wanted:
        needed |= {name: needed.get(name, 0) + group.bundles * amount for name, amount in group.bundle.items()}
    for name, amount in needed.items():
        if (total := sum(node.get(name, 0) for node in nodes)) < amount - 1e-6:
            return f"that is {amount:g} {name}, and the cluster has {total:g}"
    for group in wanted:
        fits = [min(int(node.get(name, 0) / one + 1e-6) for name, one in group.bundle.items()) for node in nodes]
        if sum(fits) < group.bundles:
            return f"each must fit on one node, and the cluster has room for {sum(fits)} of the {group.role}'s"
    return None


def rank_variables(sites: Sequence[Site]) -> list[dict[int, dict[str, str]]]:
    """For each of the trainer's bundles, its ranks with their variables. A node's ranks are neighbours.

    All ranks of a node see all its reserved GPUs, as under Paddle's launcher, so that NCCL can connect them directly.
    """
    nodes = list(Counter(site.node for site in sites))
    slots = [
        (index, site, f"{site.host if len(nodes) > 1 else '127.0.0.1'}:{port}")
        for node in nodes
        for index, site in enumerate(sites)
        if site.node == node
        for port in site.ports
    ]
    host, _, port = slots[0][2].rpartition(":")
    shared = {
        **master_variables(host, int(port)),
        **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"), str(len(slots))),
        "PADDLE_NNODES": str(len(nodes)),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoint for _, _, endpoint in slots),
    }
    found: list[dict[int, dict[str, str]]] = [{} for _ in sites]
    placed: Counter[str] = Counter()
    for number, (index, site, endpoint) in enumerate(slots):
        neighbours, local = [one for one in sites if one.node == site.node], str(placed[site.node])
        placed[site.node] += 1
        found[index][number] = {
            **shared,
            **dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"), str(number)),
            **dict.fromkeys(("PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_RANK"), local),
            "PADDLE_LOCAL_SIZE": str(sum(len(one.ports) for one in neighbours)),
            "PADDLE_CURRENT_ENDPOINT": endpoint,
            "CUDA_VISIBLE_DEVICES": ",".join(gpu for one in neighbours for gpu in one.gpus),
            **({"FLAGS_selected_gpus": local} if site.gpus else {"PADDLE_DISTRI_BACKEND": "gloo"}),
        }
    return found


def passed_variables(config: Config, environment: Mapping[str, str]) -> dict[str, str]:
    """The rest of the command's environment describes its own machine, so the nodes keep theirs."""
    names = settings(config).pass_env
    if missing := [name for name in names if name not in environment]:
        raise ConfigError(f"Distributed.ray.pass_env names {missing[0]}, which is not set. Set it, or remove it.")
    names = [*names, *(value_at(config, f"{key}.api_key_env") for key in _SERVER_KEYS.values())]
    return {name: value for name, value in environment.items() if name.startswith(_PASSED) or name in names}
