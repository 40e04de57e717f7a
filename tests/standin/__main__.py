"""Run a ppfleetx command, or Python, on the stand-in accelerator.

  python CHECKOUT/tests/standin --cuda train -c config.yaml --nproc 2
  python CHECKOUT/tests/standin python my_script.py

A command's config runs on the stand-in whatever its Global.device says. In a script, `gpu` and `auto` mean the
stand-in, and `cpu` stays the CPU. Inside the checkout, `python -m tests.standin` does the same.
"""

import argparse
import math
import os
import sys
import types
from pathlib import Path

if not __package__:  # It was run by its path, from a user's own folder, which may have a `tests` package too.
    sys.modules["tests"] = types.ModuleType("tests")
    sys.modules["tests"].__path__ = [str(Path(__file__).resolve().parents[1])]

from tests.standin import NAME, environment
from tests.standin.build import BuildError, build, unavailable


def _at_least(least, kind=float):
    def number(text):
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number of at least {least}")
        return kind(text)

    return number


def _parser():
    parser = argparse.ArgumentParser(
        "python -m tests.standin",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add, amount, count = parser.add_argument, _at_least(0), _at_least(1, int)
    add("--build", action="store_true", help="compile the stand-in now, and not at its first use")
    add("--cuda", action="store_true", help="take the branches that only CUDA takes, with formulas for fused kernels")
    add("--devices", type=count, metavar="N", help="how many devices there are (default 4)")
    add("--memory", dest="memory_mb", type=count, metavar="MB", help="each rank's device memory (default 4096)")
    add("--latency", dest="latency_us", type=amount, metavar="US", help="the link's microseconds for a collective")
    add("--bandwidth", dest="bandwidth_gb_s", type=amount, metavar="GB_S", help="its gigabytes a second, each way")
    add("--delay", dest="delay_us", type=amount, metavar="US", help="start collectives late, to show a missing wait")
    add("--timeout", type=amount, metavar="S", help="end a rank that waits so long for another (default 90; 0: never)")
    add("--hang", action="store_true", help="go on waiting for a rank that has died, as NCCL does")
    add("command", nargs=argparse.REMAINDER, help="a ppfleetx command, or `python`, with its arguments")
    return parser


def _python_arguments(command):
    """What Python is to run, and what that means for the device."""
    if command[0] == "python":
        return command[1:], "`gpu` and `auto` mean it; `cpu` stays the CPU"
    if any(word.startswith(("-c", "--config")) for word in command):
        return ["-m", "ppfleetx", *command, "-o", f"Global.device={NAME}"], "It replaces the config's Global.device"
    return ["-m", "ppfleetx", *command], "`gpu` and `auto` mean it; `cpu` stays the CPU"


def main():
    parser = _parser()
    settings = vars(parser.parse_args())
    command, only_builds = settings.pop("command", []), settings.pop("build", False)
    if only_builds and not command:
        print(f"Not built: {reason}." if (reason := unavailable()) else f"The stand-in is in {build()}.")
        return
    if not command:
        parser.error("name a ppfleetx command, as in `train -c config.yaml`, or `python SCRIPT`")
    if command[0].endswith(".py"):
        parser.error(f"to run a script, write `python {command[0]}`")
    arguments, meaning = _python_arguments(command)
    # Paddle would otherwise log seven lines about the plugin in each process.
    variables = {"GLOG_minloglevel": "1", **os.environ, **environment(replaces_gpu=True, **settings)}
    print(f"The stand-in accelerator is {NAME}, and computes on the CPU. {meaning}.", file=sys.stderr, flush=True)
    os.execve(sys.executable, [sys.executable, *arguments], variables)


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(f"error: {error}")
