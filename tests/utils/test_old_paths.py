import importlib
import sys

import pytest
import yaml

from ppfleetx import log
from ppfleetx.utils import config, logger

ENV = "set_seed init_dist_env get_local_rank get_data_world_size get_data_world_rank"


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("core", "BasicEngine EagerEngine InferenceEngine TensorRTConfig BasicModule"),
        ("core.engine", "BasicEngine EagerEngine InferenceEngine TensorRTConfig"),
        ("core.module.basic_module", "BasicModule"),
        ("models", "build_module"),
        ("data", "build_dataloader"),
        ("optims", "build_lr_scheduler build_optimizer"),
        ("utils.config", "parse_args get_config print_config AttrDict"),
        ("utils.env", ENV),
        ("distributed.apis.env", f"{ENV} get_hcg set_hcg get_seed get_dp_seed"),
        ("utils.log", "logger"),
    ],
)
def test_paddlefleetx_names_are_where_its_scripts_look(module, names):
    found = importlib.import_module(f"ppfleetx.{module}")
    assert [name for name in names.split() if not hasattr(found, name)] == []


def test_a_script_reads_and_shows_its_config(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script.py", "-c", "gpt_124m", "-o", "Engine.max_steps=7"])
    args = config.parse_args()
    loaded = config.get_config(args.config, overrides=args.override, show=True)
    assert loaded.Engine.max_steps == 7
    assert yaml.safe_load(capsys.readouterr().out) == loaded


def test_the_logger_also_writes_to_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(log.logger, "handlers", list(log.logger.handlers))
    for _ in range(2):
        logger.init_logger(log_file=tmp_path / "logs/run.log")
    logger.info("step %d", 3)
    log.logger.handlers[-1].close()
    assert capsys.readouterr().err == "step 3\n"
    assert (tmp_path / "logs/run.log").read_text().partition("] ")[2] == "ppfleetx INFO: step 3\n"
