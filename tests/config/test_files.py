import codecs

import pytest

from ppfleetx.config import get_config
from ppfleetx.config.loading import read_config
from ppfleetx.errors import ConfigError

CLEAN = """\
Engine:
  max_steps: 10000
  mix_precision:
    enable: true
  save_load:
    output_dir: 运行 一
Optimizer:
  lr:
    learning_rate: 0.0001
"""


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        f"---\n{CLEAN}---\n",
        *[CLEAN.replace("true", word) for word in ("yes", "True", '"true"')],
        *[CLEAN.replace("10000", number) for number in ("10_000", "1e4", '"10000"', "'1e4'", "10000.0")],
        *[CLEAN.replace("0.0001", number) for number in ("1e-4", "1E-04", '"1e-4"')],
    ],
    ids=lambda _: "",
)
def test_files_as_people_save_them_equal_the_clean_one(write, saved):
    config = get_config(write(saved, "my configs/a b.yaml"))
    assert config == get_config(write(CLEAN))
    assert (config.Engine.max_steps, config.Optimizer.lr.learning_rate) == (10000, 0.0001)
    assert config.Engine.save_load.output_dir == "运行 一"


def test_an_exponent_is_a_number_everywhere_and_quoted_digits_stay_text(write):
    name = write('Model: {module: "m.py:M", rate: 1e-4, label: "123"}\nOptimizer: {lr: {learning_rate: 1}}')
    config = get_config(name, ["Optimizer.lr.learning_rate=1e-4", "+Model.other=1e-4", "+Model.tag='123'"])
    assert config.Optimizer.lr.learning_rate == config.Model.rate == config.Model.other == 0.0001
    assert config.Model.label == config.Model.tag == "123"


def test_home_is_expanded(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("Engine: {save_load: {output_dir: ~/runs}}", "base.yaml")
    write("_base_: ~/base.yaml", "sub/c.yaml")
    assert get_config("~/sub/c.yaml").Engine.save_load.output_dir == str(tmp_path / "runs")


def test_bases_merge_deeply_and_are_relative_to_their_file(write):
    write("A: {x: 1, list: [1, 2], gone: 1, inner: {p: 1}}\nB: {old: 1}", "root.yaml")
    write("_base_: ../root.yaml\nA: {inner: {q: 2}, list: [3]}", "sub/middle.yaml")
    name = write("_base_: sub\\middle.yaml\nA: {gone: null}\nB: {_inherited_: False, new: {_inherited_: no, z: 1}}")
    assert read_config(name).values == {
        "A": {"x": 1, "list": [3], "gone": None, "inner": {"p": 1, "q": 2}},
        "B": {"new": {"z": 1}},
    }


def test_a_file_may_build_on_the_shipped_recipe_of_its_own_name(write):
    config = get_config(write("_base_: gpt_345m\nModel: {num_layers: 2}", "gpt_345m.yaml"))
    assert (config.Model.hidden_size, config.Model.num_layers) == (1024, 2)


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("A.list.1.x=2", {"list": [0, {"x": 2}], "none": None}),
        ("A.list.-1=[1e-3, a]", {"list": [0, [0.001, "a"]], "none": None}),
        ("A.none.deep=a=b", {"list": [0, {"x": 1}], "none": {"deep": "a=b"}}),
        ("A={k: yes}", {"k": True}),
        ("A = run #2", "run #2"),
        ("A=__import__('os').getcwd()", "__import__('os').getcwd()"),
        ("A=", None),
    ],
)
def test_overrides(write, override, value):
    assert read_config(write("A: {list: [0, {x: 1}], none: }"), [override]).values == {"A": value}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("Engine.max_steps", "an override is KEY=VALUE"),
        ("Engine..max_steps=1", "an override is KEY=VALUE"),
        ("Engine.max_step=1", "Engine.max_step is not a known key. Did you mean max_steps?"),
        ("+Engine.mine=1", "Engine.mine is not a known key"),
        ("max_steps=1", "Did you mean Engine.max_steps?"),
        ("Engine.max_steps=ten", "Engine.max_steps must be an integer, not 'ten'"),
        ("Engine.max_steps.x=1", "Engine.max_steps is 5, which has no keys"),
        ("Model.sizes.2=1", "Model.sizes is a list of 2"),
        ("Model.sizes=[1", "a bracket is not closed"),
        ("Model.widht=3", "Did you mean width? To add it, write -o +KEY=VALUE"),
        ("Task.size=3", "Task is not in the config"),
        ("_base_=gpt_124m", "only be written in a file"),
    ],
)
def test_a_bad_override_is_named(write, override, message):
    name = write("Engine: {max_steps: 5}\nModel: {module: 'm.py:M', width: 1, sizes: [1, 2]}")
    with pytest.raises(ConfigError) as caught:
        get_config(name, [override])
    assert str(caught.value).startswith(f"-o {override}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "c.yaml is empty"),
        ("- a\n- b", "c.yaml, line 1: .* this is a list"),
        ("# a comment\n_base_: c.yaml", "c.yaml, line 2: _base_ goes in a circle: c.yaml -> c.yaml"),
        ("_base_: other.yaml", "other.yaml, line 1: _base_ goes in a circle: c.yaml -> other.yaml -> c.yaml"),
        ("_base_: othr.yaml", "c.yaml, line 1: _base_ othr.yaml is neither .* Did you mean other.yaml"),
        ("_base_: gpt_354m", "c.yaml, line 1: .* Did you mean gpt_345m"),
        ("_base_: [a, b]", "c.yaml, line 1: _base_ must name one file"),
        ("_base_: .", "c.yaml, line 1: _base_ . is a folder"),
        ("Model:\n  _base_: other.yaml", "c.yaml, line 2: _base_ belongs at the top level"),
        ("Model:\n  _inherited_: maybe", "c.yaml, line 2: _inherited_ must be true or false"),
        (b"Model:\n  name: caf\xe9\n", "c.yaml, line 2: byte 0xe9"),
        pytest.param("#" * 1_000_001, "c.yaml .*1,000,000 characters", id="size"),
    ],
)
def test_a_bad_file_is_named(write, text, message):
    write("_base_: c.yaml", "other.yaml")
    with pytest.raises(ConfigError, match=f"^{message}"):
        get_config(write(text))


def test_a_chain_of_bases_has_a_limit(write):
    for number in range(40):
        write(f"_base_: {number + 1}.yaml", f"{number}.yaml")
    with pytest.raises(ConfigError, match="32 times"):
        get_config("0.yaml")


def test_an_error_names_the_file_that_last_wrote_the_key(write):
    write("Engine:\n  max_steps: wrong\n  logging_freq: wrong", "base.yaml")
    with pytest.raises(ConfigError, match=r"^base.yaml, line 3: Engine.logging_freq"):
        get_config(write("_base_: base.yaml\nEngine: {max_steps: 1}"))
    with pytest.raises(ConfigError, match=r"^c.yaml, line 2: Engine.logging_freq"):
        get_config(write("_base_: base.yaml\nEngine: {max_steps: 1, logging_freq: 0}"))


def test_keys_left_over_from_another_dataset_come_with_the_way_to_drop_them(write):
    name = write("_base_: gpt_124m\nData: {Train: {dataset: {name: JsonlDataset, path: a}}}")
    with pytest.raises(ConfigError, match=r"input_dir is not a known key.*`_inherited_: false` at c.yaml, line 2"):
        get_config(name)
    with pytest.raises(ConfigError, match=r"override all of Data\.Train\.dataset"):
        get_config("gpt_124m", ["Data.Train.dataset.name=JsonlDataset"])
