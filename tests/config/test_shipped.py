"""The recipes and the reference page."""

import math
import re
import runpy
from pathlib import Path

import pytest

from ppfleetx.config import dump, get_config
from ppfleetx.config.derived import value_at
from ppfleetx.config.loading import read_config, recipes

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/config.md").read_text(encoding="utf-8")


def fewest_ranks(name):
    keys = ("dp_degree", "mp_degree", "pp_degree", "cp_degree", "sharding.sharding_degree")
    return math.prod(value_at(read_config(name).values, f"Distributed.{key}") or 1 for key in keys)


def test_each_recipe_has_a_name_of_its_own():
    assert sorted(recipes().values()) == sorted((ROOT / "configs").rglob("*.yaml")) != []


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_loads_by_name_without_notices_and_survives_a_dump(name, notices, write):
    ranks = fewest_ranks(name)
    config = get_config(name, world_size=ranks)
    assert notices == []
    assert get_config(write(dump(config)), world_size=ranks) == config


@pytest.mark.parametrize("size", ["124m", "345m", "1.3b", "6.7b", "13b", "175b"])
def test_a_gpt_recipe_has_the_size_in_its_name(size):
    config = get_config(f"gpt_{size}", world_size=2 * fewest_ranks(f"gpt_{size}"))
    model, layout = config.Model, config.Distributed
    weights = (12 * model.num_layers * model.hidden_size + model.vocab_size) * model.hidden_size
    assert weights == pytest.approx(float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]], rel=0.03)
    assert config.Engine.max_steps * config.Global.global_batch_size * 1024 == pytest.approx(300e9, rel=0.01)
    assert model.num_layers % (layout.pp_degree * layout.virtual_pp_degree) == 0
    assert model.num_attention_heads % layout.mp_degree == 0


def test_the_reference_is_what_the_schemas_give():
    assert runpy.run_path(str(ROOT / "docs/config_reference.py"))["page"]() == PAGE, "Run `make docs`."


def test_every_key_is_explained():
    assert re.findall(r"^\| `(\S+)` .*\|  \|$", PAGE, re.MULTILINE) == [], "Give these fields a docstring."


def test_the_pages_examples_work(write):
    examples = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert [get_config(write(text)).Optimizer.lr.learning_rate for text in examples] == [1e-4, 1e-4]
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert runpy.run_path(write(script, "example.py"))["config"].Engine.max_steps == 100
