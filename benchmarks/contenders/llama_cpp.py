"""llama.cpp as a contender in decoding: writing a Llama for it, finding its best settings, and timing it."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from ppfleetx.distributed.slices import Box
from ppfleetx.models.hf.adapters import open_model


def write_gguf(source: str, path: Path, quantized: bool) -> None:
    """All matrices in F32 or in Q8_0. It needs no tokenizer, since prompts are ids."""
    import gguf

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


def times(programs: Path, model: Path, settings: str, size: int, prompt_tokens: int, new_tokens: int) -> list[float]:
    """Seconds for the prompts, whose logits give the first new token, and for the other steps. It samples nothing."""
    context = size * -(-(prompt_tokens + new_tokens) // 256) * 256
    command = [programs / "llama-batched-bench", "-m", model, "-c", context, "-npl", size, "--output-format", "jsonl"]
    command += ["-npp", prompt_tokens, "-ntg", new_tokens - 1, *settings.split()]
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    lines = [line[line.index("{") :] for line in (run.stdout + run.stderr).splitlines() if '"t_tg"' in line]
    if not lines:
        sys.exit(f"llama.cpp failed with {settings}:\n{run.stderr[-3000:]}")
    return [json.loads(lines[-1])[key] for key in ("t_pp", "t_tg")]
