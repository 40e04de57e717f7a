"""A size with too many zeros is refused before it takes memory."""

import json
import resource
import shutil
from pathlib import Path

import pytest

from ppfleetx.config import resolve
from ppfleetx.errors import ConfigError, UserError
from ppfleetx.models.hf.peft import Adapter
from ppfleetx.models.hf.pretrained import Pretrained
from tests.support.ranks import run_ranks
from tests.support.runs import FIXTURES, run_cli, tiny_settings, write_config

HUGE = 10**9
KEYS = {
    "CausalLMModule": """Model.num_layers Model.vocab_size Model.vocab_size_divisible_unit Model.hidden_size
        Model.ffn_hidden_size Model.head_dim Model.num_attention_heads Model.max_position_embeddings Model.num_experts
        Model.num_shared_experts Model.moe_ffn_hidden_size Model.vision_num_layers Model.lora.rank
        Data.Train.loader.prefetch_factor Data.Train.loader.num_workers Data.Train.dataset.max_seq_len
        Global.global_batch_size Generation.num_return_sequences""",
    "MaskedLMModule": "Model.num_hidden_layers Model.type_vocab_size Model.intermediate_size",
    "SequenceClassificationModule": "Model.num_classes",
    "GeneralClsModule": "Model.model.depth Model.model.img_size Model.model.class_num Model.model.mlp_ratio",
    "GRPOModule": "Model.rollout.max_new_tokens",
}


def cap_memory():
    """The address space may grow by 1 GiB."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (size, size))


@pytest.mark.parametrize("module, key", [(module, key) for module, keys in KEYS.items() for key in keys.split()])
def test_a_config_names_the_key_and_its_limit(tmp_path, module, key):
    with pytest.raises(ConfigError, match=rf"{key} must be less than or equal to \d+, not {HUGE}"):
        resolve(tiny_settings(tmp_path, Model__module=module, **{key: HUGE}))


def open_with_each_number_huge(folder):
    """By model and key, what became of it."""
    cap_memory()
    outcomes = {}
    for path in [*FIXTURES.glob("*/model/config.json"), FIXTURES / "gpt2/adapter/adapter_config.json"]:
        copy = shutil.copytree(path.parent, folder / str(len(outcomes)))
        config = json.loads(path.read_text())
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            for key in [key for key, value in part.items() if type(value) is int]:
                part[key], original = HUGE, part[key]
                (copy / path.name).write_text(json.dumps(config))
                part[key] = original
                try:
                    Pretrained(copy).weights() if path.name == "config.json" else Adapter(str(copy))
                    outcomes[path.parts[-3], path.name, key] = "opened"
                except UserError as error:
                    outcomes[path.parts[-3], path.name, key] = str(error)
    return outcomes


def test_a_published_config_is_refused_under_a_cap_on_memory(tmp_path):
    (outcomes,) = run_ranks(open_with_each_number_huge, 1, tmp_path)
    refused = {key for (_, _, key), outcome in outcomes.items() if f"{key} must be at most" in outcome}
    assert refused >= {"num_hidden_layers", "n_layer", "vocab_size", "hidden_size", "n_embd", "moe_num_experts", "r"}
    assert not refused & {key for (_, _, key), outcome in outcomes.items() if outcome == "opened"}


@pytest.mark.exhaustive
def test_a_model_within_the_limits_that_does_not_fit_gets_one_message(tmp_path):
    (tmp_path / "capped.py").write_text(
        "import resource\nfrom ppfleetx.models import CausalLMModule\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))\n"
    )
    model = {"module": "capped.py:CausalLMModule", "vocab_size": 2**24, "hidden_size": 2**20, "num_attention_heads": 8}
    done = run_cli("train", "-c", write_config(tmp_path / "c.yaml", tiny_settings(tmp_path, Model=model)), cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "out of memory" in done.stderr.splitlines()[-1]
