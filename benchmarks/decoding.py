"""Greedy decoding speed, against transformers. Needs torch and transformers.

    python benchmarks/decoding.py [--dtype bfloat16] [--batch-sizes 1 16] [--contenders ppfleetx transformers]

Each contender runs in its own process, in turn, for several rounds, with the same threads and allocator settings.
A figure is new tokens a second over a whole call, prompt included: the median of the rounds.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from ppfleetx import device

CONTENDERS = ("ppfleetx", "transformers", "transformers-compiled")
Generate = Callable[[list[list[int]]], list[list[int]]]


def ours(args: argparse.Namespace) -> Generate:
    from ppfleetx.generation import Sampling
    from ppfleetx.serving import load_generator

    generator = load_generator(args.model, device=args.device, dtype=args.dtype, max_batch_size=max(args.batch_sizes))
    sampling = Sampling(max_new_tokens=args.new_tokens, temperature=0, ignore_eos=True)
    return lambda prompts: [completion.token_ids for completion in generator.generate(prompts, sampling)]


def theirs(args: argparse.Namespace, compiled: bool) -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=getattr(torch, args.dtype), attn_implementation="sdpa"
    ).to("cuda" if args.device == "gpu" else args.device)
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": args.new_tokens, "do_sample": False, "pad_token_id": 0}
    if compiled:
        options["cache_implementation"] = "static"
        model.forward = torch.compile(model.forward, dynamic=False)

    @torch.inference_mode()
    def generate(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :].tolist()

    return generate


def measure(args: argparse.Namespace) -> None:
    """One contender's turn. Prints its speed and its tokens at each batch size."""
    generate = ours(args) if args.run == "ppfleetx" else theirs(args, args.run.endswith("compiled"))
    results = {}
    for size in args.batch_sizes:
        draw = random.Random(size)
        prompts = [[draw.randrange(100, 10_000) for _ in range(args.prompt_tokens)] for _ in range(size)]
        generate(prompts)  # Kernels are compiled and weights are cast on first use.
        started = time.perf_counter()
        tokens = generate(prompts)
        results[size] = {"speed": sum(map(len, tokens)) / (time.perf_counter() - started), "tokens": tokens}
    print(json.dumps(results))


def compare(args: argparse.Namespace) -> None:
    environment = os.environ | {
        "OMP_NUM_THREADS": str(device.threads()),
        # ppfleetx makes glibc keep freed memory, so its peer gets the same.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**62),
    }
    rounds: dict[str, list[dict]] = {name: [] for name in args.contenders}
    for _ in range(args.rounds):
        for name in args.contenders:
            command = [sys.executable, __file__, *sys.argv[1:], "--run", name]
            turn = subprocess.run(command, env=environment, capture_output=True, text=True)
            if turn.returncode:
                sys.exit(f"{name} failed:\n{turn.stderr}")
            rounds[name].append(json.loads(turn.stdout.splitlines()[-1]))

    where = (
        f"{device.processor().get('model name')}, {device.threads()} threads" if args.device == "cpu" else args.device
    )
    print(f"{args.model}, {args.dtype}, {args.prompt_tokens} + {args.new_tokens} tokens; {where}")
    for size in map(str, args.batch_sizes):
        speeds = {name: statistics.median(turn[size]["speed"] for turn in turns) for name, turns in rounds.items()}
        line = f"batch {size}: " + ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items()) + " tokens/s"
        if "ppfleetx" in speeds and len(speeds) > 1:
            peer = max(speeds.keys() - {"ppfleetx"}, key=speeds.__getitem__)
            rows = zip(rounds["ppfleetx"][0][size]["tokens"], rounds[peer][0][size]["tokens"], strict=True)
            same = sum(mine == other for mine, other in rows)
            line += f"; {speeds['ppfleetx'] / speeds[peer]:.2f} x {peer}, with {same} of {size} rows identical"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:2])
    parser.add_argument("--run", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    (measure if args.run else compare)(args)


if __name__ == "__main__":
    main()
