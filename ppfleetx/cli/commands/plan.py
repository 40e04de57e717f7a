"""Estimate memory and step time for each layout of a config, and rank those that fit.

It builds no weights, and needs neither the devices nor the data. The global batch stays the config's.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import re

from ppfleetx.cli.arguments import add_config_arguments
from ppfleetx.config import Config, axes, get_config, resolve
from ppfleetx.config.derived import is_derived
from ppfleetx.errors import ConfigError, UserError
from ppfleetx.log import notice, report

_UNITS = {"m": 2, "g": 3, "t": 4}
_NO_LAYOUT = [f"Distributed.{axis.key}=null" for axis in axes.AXES.values()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--devices", type=int, required=True, metavar="N")
    parser.add_argument("--memory", type=_bytes, required=True, help="of each device, such as 80GiB or 40GB")
    parser.add_argument("--json", action="store_true", help="print every layout as JSON, and nothing else")
    parser.add_argument("--all", action="store_true", help="list every layout, and not only the first ten")
    hardware = parser.add_argument_group("hardware (by default A100s, or x86 cores if Global.device is cpu)")
    hardware.add_argument("--tflops", type=float, help="what one device sustains")
    hardware.add_argument("--per-node", type=int, metavar="N", help="devices in a node")
    hardware.add_argument("--inside", type=float, metavar="GB/S", help="what a device can send within its node")
    hardware.add_argument("--between", type=float, metavar="GB/S", help="what a device can send to other nodes")


def run(args: argparse.Namespace) -> None:
    for name in ("devices", "tflops", "per_node", "inside", "between"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} is {value}. It must be above 0.")
    config, has_own_layout = _config(args)

    from ppfleetx.models import build_module
    from ppfleetx.planner import search
    from ppfleetx.planner.cost import Hardware
    from ppfleetx.planner.layouts import Layout
    from ppfleetx.planner.workload import check_plannable, describe

    check_plannable(config)
    here = resolve(config, one_process=True)
    here.Global.device, here.Global.flags = "cpu", {}
    workload = describe(config, module := build_module(here))
    if getattr(module.model, "vision", None) is not None:
        notice(
            "The plan counts the vision tower's weights, but not its activations or its time, which follow the images."
        )
    given = {
        "flops": args.tflops and args.tflops * 1e12,
        "per_node": args.per_node,
        "inside_bandwidth": args.inside and args.inside * 1e9,
        "between_bandwidth": args.between and args.between * 1e9,
    }
    usual = Hardware.usual(config.Global.device == "cpu", workload.dtype)
    hardware = dataclasses.replace(usual, **{key: value for key, value in given.items() if value})

    estimates = search.ranked(workload, args.devices, hardware, args.memory)
    if not estimates:
        raise ConfigError(
            f"No layout divides a global batch of {workload.global_batch}, {workload.layers} layers and "
            f"{workload.block.heads} heads among {args.devices} devices. Change Global.global_batch_size or --devices."
        )
    own = search.estimate(workload, Layout.of(config), hardware, args.memory) if has_own_layout else None
    needed = None if estimates[0].fits else search.devices_needed(workload, args.devices, hardware.on_cpu, args.memory)
    plan = search.Report(workload, hardware, args.devices, args.memory, estimates, own, needed)
    report(json.dumps(plan.as_json()) if args.json else "\n".join(plan.lines(None if args.all else 10)))


def _config(args: argparse.Namespace) -> tuple[Config, bool]:
    """And whether its own layout is one for these devices."""
    try:
        return get_config(args.config, args.override, world_size=args.devices), True
    except ConfigError:  # If the layout was not the cause, the same error follows.
        config = get_config(args.config, args.override, one_process=True)
    if is_derived(config, "Global.global_batch_size"):  # The batch is written for each rank.
        config = get_config(args.config, [*args.override, *_NO_LAYOUT], world_size=args.devices)
    return config, False


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mgt])(i?)b?", text.strip().lower())
    if match is None or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 512MB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])
