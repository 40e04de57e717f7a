import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfleetx.cli.main import main
from ppfleetx.config import get_config, resolve
from ppfleetx.config.yaml_io import key_paths
from ppfleetx.errors import ConfigError

GPT = "Model: {module: GPTModule}\n"
JSONL = "Data:\n  Train:\n    dataset:\n      name: JsonlDataset\n"


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("Engine:\n  save_load:\n    save_step: 1", 3, "Engine.save_load.save_step is not a known key. Did you mean"),
        ("Engine:\n  save_steps: 1", 2, "Did you mean Engine.save_load.save_steps?"),
        ("Engine:\n  max steps: 1", 2, "Did you mean max_steps?"),
        ("Engine.max_steps: 1", 1, "each part of a dotted name"),
        ("Engin:\n  max_steps: 1", 1, "Engin is not a known section. Did you mean Engine?"),
        ("optimizer:\n  name: SGD", 1, "Did you mean Optimizer?"),
        (GPT + "Engine:\nmax_steps: 1", 3, "Did you mean Engine.max_steps?"),
        (GPT + "Task: {a: 1}", 2, "Task is not a known section"),
        ("Global:\n  device: cuda", 2, "Global.device must be auto, cpu, gpu or"),
        ("Engine: 5", 1, "Engine must be a mapping of keys, not 5"),
        ("Engine:\n  max_steps:5", 1, "a colon and a space"),
        ("Engine:\n  max_steps: 1.5", 2, "Engine.max_steps must be an integer, not 1.5"),
        ("Engine:\n  max_steps: yes", 2, "Engine.max_steps must be a number, not True"),
        ("Engine:\n  max_steps: 0", 2, "Engine.max_steps must be greater than 0, not 0"),
        ("Engine:\n  max_steps: -1", 2, "unless Engine.run_mode is epoch"),
        ("Engine:\n  time_limit: soon", 2, "such as 90m"),
        ("Engine:\n  run_mode: epochs", 2, "Did you mean epoch?"),
        ("Engine:\n  callbacks:\n    - a.py:A\n    - {every: 1}", 4, "Engine.callbacks.1.name is missing"),
        ("Engine:\n  save_load:\n    output_dir: 1.10", 3, "must be text, not 1.1. Put it in quotes."),
        ("Engine:\n  save_load:\n    output_dir: ''", 3, "must not be empty"),
        ("Engine:\n  mix_precision: {dtype: bf16}", 2, "must be 'float16' or 'bfloat16', not 'bf16'"),
        ("Engine:\n  mix_precision: {custom_white_list: [a], custom_black_list: [a]}", 2, "a is in both"),
        ("Distributed:\n  sharding: {sharding_stage: 4}", 2, "less than or equal to 3"),
        ("Profiler:\n  scheduler: [5, 1]", 2, "a later step"),
        ("Model:\n  module: GPTModul", 2, "Did you mean GPTModule?"),
        ("Model:\n  module: CasualLMModule", 2, "Did you mean CausalLMModule?"),
        ("Model:\n  module: KTOModule", 2, "no built-in KTOModule. The choices are CausalLMModule, DPOModule"),
        ("Model:\n  module: ORPOModule", 2, "no built-in ORPOModule. The choices are"),
        ("Distributed:\n  tp_degree: 2", 2, "Did you mean mp_degree?"),
        ("Distributed:\n  sep_degree: 2", 2, "Did you mean cp_degree?"),
        ("Model:\n  modul: GPTModule", 2, "Did you mean module?"),
        ("Model:\n  module: MOCOModule\nGlobal: {queue: true}", 2, "MOCOModule is not available"),
        ("Model:\n  module: GPTModule\n  hiden_size: 8", 3, "Did you mean hidden_size?"),
        ("Data:\n  train:\n    dataset: {name: JsonlDataset}", 2, "Did you mean Train?"),
        ("Data:\n  Train:\n    datset: {}", 3, "Did you mean dataset?"),
        ("Data:\n  Train:\n    dataset: {path: a}", 3, "Data.Train.dataset.name is missing"),
        (JSONL, 3, "Data.Train.dataset.path is missing"),
        (JSONL + "      pth: a", 5, "Did you mean path?"),
        (JSONL + "      path:\n        - a\n        - 1", 7, "Data.Train.dataset.path.1 must be text"),
        ("Data:\n  Train:\n    dataset: {name: ImageFolder, root: a, classes: [no, yes]}", 3, "quotes around words"),
        ("Optimizer:\n  name: adamw", 2, "Did you mean AdamW?"),
        ("Optimizer:\n  learning_rate: 1", 2, "Did you mean Optimizer.lr.learning_rate?"),
        ("Optimizer:\n  lr: .nan", 2, "a finite number"),
        ("Optimizer:\n  lr: -1", 2, "greater than or equal to 0"),
        ("Optimizer:\n  lr:\n    max_lr: 1", 3, "Set Optimizer.lr.name to CosineAnnealingWithWarmupDecay"),
        ("Optimizer:\n  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 1, min_lr: 2}", 2, "must not exceed"),
        ("Global:\n  global_batch_size: 8\n  micro_batch_size: 3", 3, "must divide the local batch size, 8. Try 2."),
        ("Global:\n  global_batch_size: 8\n  local_batch_size: 4", 2, "Write only one of them"),
        ("Distributed:\n  mp_degree: 2", 2, "a multiple of 2 ranks, but the job has 1 rank. Start 2 (--nproc 2"),
        ("Distributed:\n  dp_degree: 8", 2, "-o Distributed.dp_degree=null"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place_and_mend(write, text, line, message):
    with pytest.raises(ConfigError) as caught:
        get_config(write(text))
    assert str(caught.value).startswith(f"c.yaml, line {line}: ")
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_terminal_escape_in_a_key_is_printed_as_text(write, capsys):
    assert main(["train", "-c", str(write(r'Engine: {"\e[2J\x9b\r": 1}'))]) == 2
    assert r"Engine.\x1b[2J\x9b\r is not a known key" in capsys.readouterr().err


COMPLETE = get_config("gpt_124m").to_dict()
JUNK = st.sampled_from([None, True, -1, 0, 3, 1.5, 10**30, float("inf"), "", "x", "a:b", [], [None], {}, {1: {}}])


@settings(max_examples=400)
@given(st.sampled_from([path for path in key_paths(COMPLETE) if path]), JUNK, st.booleans())
def test_any_value_anywhere_is_resolved_for_good_or_refused(path, junk, one_process):
    config = section = resolve(COMPLETE).to_dict()
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = junk
    resolved = None
    with contextlib.suppress(ConfigError):
        resolved = resolve(config, one_process=one_process)
    assert resolved is None or resolve(resolved) == resolved
    if resolved is not None:  # A copy is checked anew, where the config itself would only be copied.
        assert resolve(resolved.copy()) == resolved
