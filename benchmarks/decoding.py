"""Greedy decoding speed, against transformers or llama.cpp.

    python benchmarks/decoding.py [--dtype float32 bfloat16] [--batch-sizes 1 16]    # needs torch and transformers
    python benchmarks/decoding.py --llama-cpp FOLDER --dtype float32 int8            # needs gguf
    python benchmarks/decoding.py --perplexity TEXT_FILE --dtype float32 int8
    python benchmarks/decoding.py --profile --batch-sizes 16                         # needs perf

Each contender runs in its own process, in turn, for several rounds, with the same threads and allocator settings.
A figure is new tokens a second over a whole call, prompt included: the median of the rounds.
"""

from __future__ import annotations

import argparse
import collections
import functools
import json
import math
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx import device

CONTENDERS = ("ppfleetx", "transformers", "transformers-compiled")
WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1 + 2 / 32}
_EMBEDDING = "embeddings.tokens.weight"
_PARTS = {
    "waiting for another thread": r"Team::spin|libgomp",
    "biases, activations and storing the matmuls' results": r"Multiplication|multiply_panels|finish_panel",
    "attention outside its tiles, rotation and storing keys": r"Pass::(attend|place|turn|readers)|weigh\b",
    "choosing tokens": r"pick_tokens|Row::",
    "norms, embeddings and sharing out the work": r"kernels-",
}
Generate = Callable[[list[list[int]]], list[list[int]]]


def load(args: argparse.Namespace, dtype: str) -> Any:
    from ppfleetx.ops.cpu import decoder
    from ppfleetx.serving import load_generator

    if args.all_bits:
        decoder.fits_bfloat16 = lambda _: False
    options = {"quantize": dtype} if dtype == "int8" else {"dtype": dtype}
    return load_generator(args.model, device=args.device, max_batch_size=max(args.batch_sizes), **options)


def ours(args: argparse.Namespace) -> Generate:
    from ppfleetx.generation import Sampling

    generator = load(args, args.dtype[0])
    sampling = Sampling(max_new_tokens=args.new_tokens, temperature=0, ignore_eos=True)
    return lambda prompts: [completion.token_ids for completion in generator.generate(prompts, sampling)]


def theirs(args: argparse.Namespace, compiled: bool) -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=getattr(torch, args.dtype[0]), attn_implementation="sdpa"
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


def random_prompts(args: argparse.Namespace, size: int) -> list[list[int]]:
    draw = random.Random(size)
    return [[draw.randrange(100, 10_000) for _ in range(args.prompt_tokens)] for _ in range(size)]


def measure(args: argparse.Namespace) -> None:
    """One contender's turn. Prints its speed and its tokens at each batch size."""
    generate = ours(args) if args.run == "ppfleetx" else theirs(args, args.run.endswith("compiled"))
    results = {}
    for size in args.batch_sizes:
        prompts = random_prompts(args, size)
        generate(prompts)  # Kernels are compiled and weights are cast on first use.
        started = time.perf_counter()
        tokens = generate(prompts)
        results[size] = {"speed": sum(map(len, tokens)) / (time.perf_counter() - started), "tokens": tokens}
    print(json.dumps(results))


def bandwidth() -> float:
    """Bytes a second that all threads read from memory."""
    parts = np.split(np.arange(device.threads() * (2**27 // device.threads()), dtype=np.int32), device.threads())
    with ThreadPoolExecutor(len(parts)) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=7))
    return sum(part.nbytes for part in parts) / seconds


def bytes_read(model: str, dtype: str, narrows: bool) -> float:
    """For one token. Of an embedding that is not also the output layer, only a row is."""
    from ppfleetx.distributed.slices import Box
    from ppfleetx.models.hf.adapters import open_model
    from ppfleetx.ops.cpu.decoder import fits_bfloat16

    pretrained = open_model(model)
    skipped = {"embeddings.positions.weight"} | (set() if pretrained.spec.tie_word_embeddings else {_EMBEDDING})
    weights, total = pretrained.weights(), 0.0
    for name, shape in weights.shapes().items():
        if name not in skipped and len(shape) == 2:
            is_half = (
                narrows
                and dtype == "float32"
                and fits_bfloat16(np.ascontiguousarray(weights.read(name, Box.whole(shape))))
            )
            total += math.prod(shape) * WEIGHT_BYTES["bfloat16" if is_half else dtype]
    return total


def environment() -> dict[str, str]:
    return os.environ | {
        "OMP_NUM_THREADS": str(device.threads()),
        # ppfleetx makes glibc keep freed memory, so its peer gets the same.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**62),
    }


def own_turn(name: str, dtype: str) -> dict[int, dict]:
    command = [sys.executable, __file__, *sys.argv[1:], "--dtype", dtype, "--run", name]
    turn = subprocess.run(command, env=environment(), capture_output=True, text=True)
    if turn.returncode:
        sys.exit(f"{name} failed:\n{turn.stderr}")
    return {int(size): result for size, result in json.loads(turn.stdout.splitlines()[-1]).items()}


def llama_cpp_turn(args: argparse.Namespace, dtype: str, folder: Path) -> Callable[[], dict[int, dict]]:
    from contenders.llama_cpp import LlamaCpp, write_gguf

    write_gguf(args.model, folder / "model.gguf", quantized=dtype == "int8")
    peer = LlamaCpp(args.llama_cpp, folder / "model.gguf", args.prompt_tokens, args.new_tokens, environment())
    features = peer.features()
    print(f"llama.cpp is built for: {'unknown' if features is None else ', '.join(features)}", flush=True)
    if features is not None and device.processor_has("avx2") and "avx2" not in features:
        print("That is less than this processor has, so the comparison flatters ppfleetx. Build it from source.")
    settings = {size: peer.best_settings(size, device.threads()) for size in args.batch_sizes}

    def turn() -> dict[int, dict]:
        """The faster of its two best settings counts."""
        best = {size: max((peer.speed(one, size), one) for one in each) for size, each in settings.items()}
        return {size: {"speed": speed, "settings": one} for size, (speed, one) in best.items()}

    return turn


def compare(args: argparse.Namespace, dtype: str, folder: Path) -> None:
    where = (
        f"{device.processor().get('model name')}, {device.threads()} threads" if args.device == "cpu" else args.device
    )
    print(f"{args.model}, {dtype}, {args.prompt_tokens} + {args.new_tokens} tokens; {where}", flush=True)
    turns = {name: functools.partial(own_turn, name, dtype) for name in args.contenders}
    if args.llama_cpp:
        turns["llama.cpp"] = llama_cpp_turn(args, dtype, folder)
    rounds: dict[str, list[dict]] = {name: [] for name in turns}
    bandwidths = []
    for _ in range(args.rounds):
        bandwidths.append(bandwidth())
        for name, turn in turns.items():
            rounds[name].append(turn())

    for size in args.batch_sizes:
        results = {
            name: sorted((one[size] for one in each), key=lambda one: one["speed"]) for name, each in rounds.items()
        }
        speeds = {name: statistics.median(one["speed"] for one in each) for name, each in results.items()}
        line = f"batch {size}: " + ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items()) + " tokens/s"
        if "ppfleetx" in speeds and len(speeds) > 1:
            peer = max(speeds.keys() - {"ppfleetx"}, key=speeds.__getitem__)
            line += f"; {speeds['ppfleetx'] / speeds[peer]:.2f} x {peer}, with "
            if "tokens" in (best := results[peer][-1]):
                rows = zip(results["ppfleetx"][0]["tokens"], best["tokens"], strict=True)
                line += f"{sum(mine == other for mine, other in rows)} of {size} rows identical"
            else:
                line += best["settings"]
        print(line, flush=True)
        if size == 1 and args.device == "cpu":
            limit, shares = max(bandwidths), []
            for name, speed in speeds.items():
                read = bytes_read(args.model, dtype, narrows=name == "ppfleetx" and not args.all_bits)
                shares.append(f"{name} {speed * read / limit:.0%}, at {read / 1e6:.0f} MB a token")
            print(f"  share of the memory's {limit / 1e9:.1f} GB/s: {'; '.join(shares)}")


def perplexity(args: argparse.Namespace, dtype: str) -> None:
    """Over the text's first tokens, in windows that do not overlap."""
    from ppfleetx.generation import Sampling

    generator = load(args, dtype)
    ids = generator.tokenizer.encode(args.perplexity.read_text(), special_tokens=False)[: args.perplexity_tokens]
    windows = [ids[start : start + 1024] for start in range(0, len(ids), 1024)]
    completions = generator.generate(windows, Sampling(max_new_tokens=0, prompt_logprobs=0))
    scores = [score.logprob for completion in completions for score in completion.prompt_logprobs]
    print(f"{dtype}: perplexity {math.exp(-statistics.fmean(scores)):.4f} over {len(scores)} tokens", flush=True)


def part_of(symbol: str) -> str:
    """Attention shares the matmuls' tiles, so a tile goes by its shape."""
    from ppfleetx.ops.cpu.decoder import STORAGES

    if tile := re.search(r"tile<\(Storage\)(\d), (\d+)l", symbol):
        return f"tiles of {tile[2]} rows, on {STORAGES[int(tile[1])]}"
    return next((part for part, pattern in _PARTS.items() if re.search(pattern, symbol)), "Python and the system")


def profile(args: argparse.Namespace, dtype: str, folder: Path) -> None:
    """The prompts' share of a call, and where the threads are during the steps after them."""
    from ppfleetx.generation import Sampling

    generator, data = load(args, dtype), str(folder / "perf.data")
    sampling = Sampling(max_new_tokens=args.new_tokens, temperature=0, ignore_eos=True)
    for size in args.batch_sizes:
        prompts, calls = random_prompts(args, size), []
        generator.generate(prompts, sampling)
        with subprocess.Popen(["perf", "record", "-qk", "monotonic", "-o", data, "-p", str(os.getpid())]) as perf:
            time.sleep(1)
            for _ in range(args.rounds):
                started, batch = time.monotonic(), generator.new_batch()
                for prompt in prompts:
                    batch.add(generator.prepare(prompt, sampling))
                batch.step()
                prompted = time.monotonic()
                while batch:
                    batch.step()
                calls.append((started, prompted, time.monotonic()))
            perf.terminate()
        script = subprocess.check_output(["perf", "script", "-i", data, "-F", "time,ip,sym,dso"], text=True)
        samples = (line.split(":", 1) for line in script.splitlines())
        parts = collections.Counter(
            part_of(symbol) for when, symbol in samples if any(begin < float(when) < end for _, begin, end in calls)
        )
        prompt, steps = np.median(np.diff(calls), axis=0)
        print(f"{dtype}, batch {size}: the prompts take {prompt / (prompt + steps):.0%} of {prompt + steps:.2f} s.")
        print(f"A step takes {steps / (args.new_tokens - 1) * 1e3:.1f} ms:")
        for part, count in parts.most_common():
            print(f"{count / parts.total():7.1%}  {part}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--dtype", nargs="+", choices=list(WEIGHT_BYTES), default=["float32"])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="the one that holds llama-batched-bench")
    parser.add_argument("--all-bits", action="store_true", help="store float32 in 4 bytes, as for trained weights")
    parser.add_argument("--perplexity", type=Path, metavar="TEXT_FILE", help="score this text, and time nothing")
    parser.add_argument("--perplexity-tokens", type=int, default=8192)
    parser.add_argument("--profile", action="store_true", help="show where our time goes, and race nothing")
    parser.add_argument("--run", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.contenders = args.contenders or CONTENDERS[: 1 if args.llama_cpp else 2]
    if "int8" in args.dtype and not (args.perplexity or args.profile) and set(args.contenders) != {"ppfleetx"}:
        parser.error("transformers has no int8 here. Pass --llama-cpp, or --contenders ppfleetx.")
    if args.llama_cpp and ("bfloat16" in args.dtype or args.device != "cpu" or args.new_tokens < 2):
        parser.error("llama.cpp runs on the CPU, in float32 or int8, for 2 or more new tokens.")
    if args.llama_cpp and not (args.llama_cpp / "llama-batched-bench").is_file():
        parser.error(f"{args.llama_cpp} holds no llama-batched-bench.")
    if args.profile and (args.llama_cpp or args.perplexity or args.new_tokens < 2 or not shutil.which("perf")):
        parser.error("--profile needs perf and 2 or more new tokens, and takes neither --llama-cpp nor --perplexity.")
    if args.run:
        return measure(args)
    for dtype in args.dtype:
        with tempfile.TemporaryDirectory() as folder:
            if args.perplexity:
                perplexity(args, dtype)
            else:
                (profile if args.profile else compare)(args, dtype, Path(folder))


if __name__ == "__main__":
    main()
