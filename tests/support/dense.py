"""A dense Llama at a fixed length on the stand-in, for counting what an update asks of the device."""

import json

from tests import standin
from tests.support.layouts import layout_keys
from tests.support.runs import tiny_settings

LAYERS, WIDTH, FFN, VOCABULARY, LENGTH, MICRO_BATCHES = 4, 64, 192, 256, 32, 2


def settings_of(folder, layout, changes):
    rows = folder / "rows.jsonl"
    rows.write_text((json.dumps({"input_ids": list(range(LENGTH + 1))}) + "\n") * 64)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "ffn_hidden_size": FFN, "num_layers": LAYERS}
    readers = 2 ** (("dp" in layout) + ("stage" in layout) + ("shards4" in layout))
    keys = {
        "Global.device": standin.NAME,
        "Global.global_batch_size": readers * MICRO_BATCHES,
        "Engine.max_steps": 3,
        "Engine.mix_precision": {"enable": True, "dtype": "bfloat16"},
        "Model": {"module": "CausalLMModule", "name": "Llama", "num_attention_heads": 4, **sizes},
        "Model.tie_word_embeddings": False,
        "Data": {"Train": {"dataset": {"name": "JsonlDataset", "path": str(rows), "max_seq_len": LENGTH}}},
    }
    return tiny_settings(folder / layout, **{**keys, **layout_keys(layout), **changes})
