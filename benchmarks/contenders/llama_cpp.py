"""llama.cpp as a contender in decoding: writing a Llama for it, finding its best settings, and timing it."""

from __future__ import annotations

import ctypes
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np

from ppfleetx.distributed.slices import Box
from ppfleetx.models.hf.adapters import open_model

_TRIAL_STEPS = 10


def write_gguf(source: str, path: Path, quantized: bool) -> None:
    """All matrices in F32 or in Q8_0. It needs no tokenizer, since prompts are ids."""
    import gguf

    logging.getLogger("gguf").setLevel(logging.WARNING)
    pretrained = open_model(source)
    spec, weights = pretrained.spec, pretrained.weights()
    if spec.name != "Llama" or spec.rope_scaling or spec.attention_bias or spec.mlp_bias:
        sys.exit(f"Only a plain Llama can be written for llama.cpp, and {source} is none.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_block_count(spec.num_layers)
    writer.add_feed_forward_length(spec.ffn_hidden_size)
    writer.add_head_count(spec.num_attention_heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_rope_freq_base(spec.rope_theta)
    writer.add_layer_norm_rms_eps(spec.norm_epsilon)
    writer.add_tokenizer_model("none")

    def read(name: str) -> np.ndarray:
        return weights.read(f"{name}.weight", Box.whole(weights.shapes()[f"{name}.weight"])).astype(np.float32)

    def add(name: str, values: np.ndarray) -> None:
        kind = gguf.GGMLQuantizationType["Q8_0" if quantized and values.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)

    def interleaved(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1, 2, spec.head_dim // 2, spec.hidden_size).swapaxes(1, 2).reshape(rows.shape)

    add("token_embd", read("embeddings.tokens"))
    add("output_norm", read("norm"))
    if not spec.tie_word_embeddings:
        add("output", read("head"))
    for index in range(spec.num_layers):
        ours = f"layers.{index}"
        q, k, v = np.split(read(f"{ours}.attention.qkv").T, np.cumsum(spec.block().qkv_widths[:2]))
        gate, up = np.split(read(f"{ours}.mlp.up").T, 2)
        tensors = {"attn_norm": read(f"{ours}.attention_norm"), "attn_q": interleaved(q), "attn_k": interleaved(k)}
        tensors |= {"attn_v": v, "attn_output": read(f"{ours}.attention.out").T, "ffn_norm": read(f"{ours}.mlp_norm")}
        for name, values in (
            tensors | {"ffn_gate": gate, "ffn_up": up, "ffn_down": read(f"{ours}.mlp.down").T}
        ).items():
            add(f"blk.{index}.{name}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """`llama-batched-bench` on one file. It takes random prompts, and does not even choose a token."""

    def __init__(
        self, programs: Path, model: Path, prompt_tokens: int, new_tokens: int, environment: dict[str, str]
    ) -> None:
        self._environment = environment
        self._program, self._model = programs / "llama-batched-bench", model
        self._prompt_tokens, self._steps = prompt_tokens, new_tokens - 1  # The prompt's pass gives the first token.

    def speed(self, settings: str, size: int, steps: int | None = None) -> float:
        """New tokens a second over a whole call. With `steps`, estimated from that many and without a warm-up."""
        context = size * -(-(self._prompt_tokens + self._steps) // 256) * 256
        command = [self._program, "-m", self._model, "-c", context, "-npl", size, "-npp", self._prompt_tokens]
        command += ["-ntg", steps or f"1,{self._steps}", "--output-format", "jsonl", *settings.split()]
        for _ in range(5):  # Now and then it exits before its log has been written.
            run = subprocess.run(list(map(str, command)), env=self._environment, capture_output=True, text=True)
            lines = [line[line.index("{") :] for line in (run.stdout + run.stderr).splitlines() if '"t_tg"' in line]
            if run.returncode or lines:
                break
        if run.returncode or not lines:
            sys.exit(f"llama.cpp failed with {settings}:\n{run.stderr[-3000:]}")
        times = json.loads(lines[-1])
        return size * (self._steps + 1) / (times["t_pp"] + times["t_tg"] * self._steps / times["tg"])

    def best_settings(self, size: int, threads: int) -> list[str]:
        """The two fastest in a short trial: first of the kinds of attention, then of variations on the best."""
        kinds = [("on", "f16"), ("on", "f32"), ("on", "q8_0"), ("off", "f16"), ("off", "f32")]
        tried = [f"-t {threads} -fa {flash} -ctk {kind} -ctv {kind}" for flash, kind in kinds]
        speeds = {settings: self.speed(settings, size, _TRIAL_STEPS) for settings in tried}
        best = max(speeds, key=speeds.__getitem__)
        tried = [f"{best} -dev none", *([f"{best} -kvu"] if size > 1 else [])]  # without BLAS; one cache for all
        tried += [best.replace(f"-t {threads}", f"-t {threads // 2} -tb {threads}")] if threads > 2 else []
        speeds |= {settings: self.speed(settings, size, _TRIAL_STEPS) for settings in tried}
        return sorted(speeds, key=speeds.__getitem__)[-2:]

    def features(self) -> list[str] | None:
        """The instruction sets that it was built for. None for a build that is static, or chooses as it starts."""
        folders = self._program.parent, self._program.parent.parent / "lib"
        found = next((path for folder in folders if (path := folder / "libggml-cpu.so").exists()), None)
        if found is None:
            return None
        library = ctypes.CDLL(str(found.resolve()))
        names = ("sse3", "avx", "avx2", "avx512", "avx512_vnni")
        return [name for name in names if getattr(library, f"ggml_cpu_has_{name}")()]
