"""Teachers and reward models on a mock of both engines."""

import numpy as np
import pytest

from ppfleetx.errors import ConfigError
from ppfleetx.models.hf.convert import convert_to_hf
from tests.support import mock_engine
from tests.support.distilling import ON_POLICY, distill_config, write_rows
from tests.support.rewards import LLAMA, SEVERAL, assert_same_run, reward_model
from tests.support.runs import tiny_config, train
from tests.support.servers import LORA, assert_ended, config_for

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.mark.parametrize("kind", ["vllm", pytest.param("sglang", marks=pytest.mark.exhaustive)])
def test_a_served_reward_is_the_local_one(tmp_path, kind):
    reward = {"pretrained": reward_model(tmp_path / "reward"), "model_weight": 0.5, "functions": SEVERAL}
    server = {"engine": kind, "python": mock_engine.as_python(tmp_path)}
    local, served = (
        train(config_for(tmp_path / name, Model__reward=reward | more, Engine__max_steps=1))
        for name, more in (("local", {}), ("served", {"server": server}))
    )
    assert_same_run(served, local, "reward", "reward_model")
    assert_ended(tmp_path)


def test_vllm_teaches_a_row_that_fills_its_context(tmp_path, engine):
    rows = [{"input_ids": ids.tolist()} for ids in np.random.default_rng(0).integers(0, 256, (2, 64))]
    dataset = {"name": "JsonlDataset", "path": write_rows(tmp_path / "rows.jsonl", rows)}
    options = {"Model__teacher_top_k": 5, "Engine__max_steps": 1, "Global__global_batch_size": 2}
    served = {"Model__teacher": None, "Model__teacher_server": {"url": engine.url}}
    runs = [train(distill_config(tmp_path / str(len(more)), dataset, **options, **more)) for more in (served, {})]
    assert_same_run(*runs, "loss")


def test_one_server_both_teaches_and_samples_only_awake_and_under_an_adapter(tmp_path, engine):
    dataset = {"name": "DistillDataset", "path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "1="}] * 8)}
    options = {"Model__pretrained": str(LLAMA), "Model__sampled_share": 1, "Model__teacher_top_k": 5}
    options |= {"Engine__max_steps": 2, "Global__global_batch_size": 2}
    served = {"Model__teacher": None, "Model__teacher_server": {"url": engine.url + "/v1", "timeout": 5, "retries": 0}}

    def run(name, sleep=False, **keys):
        rollout = {"engine": "vllm", "url": engine.url, "max_new_tokens": 2, "sleep": sleep}
        return train(distill_config(tmp_path / name, dataset, Model__rollout=rollout, **options, **keys))

    shared = run("shared", **served, **LORA)
    assert_same_run(shared, run("local", **LORA), "loss")
    for name, keys in {"whole": {}, "asleep": {"sleep": True, **LORA}}.items():
        with pytest.raises(ConfigError, match=r"teacher_server\.url and Model\.rollout\.url both name"):
            run(name, **served, **keys)


@pytest.mark.exhaustive
def test_distillation_with_the_students_and_the_teachers_own_sglang(tmp_path):
    rows = [{"prompt": f"{n}=", "response": "x", "follow_ups": ["?"]} for n in range(8)]
    dataset = {"name": "DistillDataset", "path": write_rows(tmp_path / "rows.jsonl", rows)}
    options = {**ON_POLICY, "Model__pretrained": str(LLAMA), "Model__teacher_top_k": 5}
    options["Model__teacher"] = {"pretrained": str(tmp_path / "teacher")}
    convert_to_hf(str(train_briefly(tmp_path / "trained")), tmp_path / "teacher")
    local = train(distill_config(tmp_path / "local", dataset, **options))

    own = {"engine": "sglang", "python": mock_engine.as_python(tmp_path)}
    options["Model__rollout"] = ON_POLICY["Model__rollout"] | own
    options |= {"Model__teacher": None, "Model__teacher_server": own | options["Model__teacher"]}
    served = train(distill_config(tmp_path / "served", dataset, **options))
    assert_same_run(served, local, "loss")
    assert max(served.column("logprob_gap")) < 1e-5 and len(mock_engine.starts(tmp_path)) == 2
    assert_ended(tmp_path)
    options["Model__teacher_server"]["pretrained"] = str(tmp_path / "trained")
    with pytest.raises(ConfigError, match="a server cannot load a run"):
        train(distill_config(tmp_path / "refused", dataset, **options))


def train_briefly(folder):
    train(tiny_config(folder, LLAMA.parent, Engine__max_steps=1))
    return folder
