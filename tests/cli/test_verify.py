import re

import pytest

from ppfleetx.cli.main import main
from tests.support.layouts import layout_keys
from tests.support.runs import run_cli, tiny_settings, write_config
from tests.support.toys import toy_settings


def verify(tmp_path, settings, *flags):
    return run_cli("verify", "-c", write_config(tmp_path / "config.yaml", settings), "--nproc", 2, *flags, timeout=300)


@pytest.mark.exhaustive
def test_a_right_layout_passes_although_the_config_has_dropout(tmp_path):
    keys = {"Model.hidden_dropout_prob": 0.3, "Optimizer.epsilon": 1e-8, **layout_keys("mp2+sequence")}
    done = verify(tmp_path, tiny_settings(tmp_path / "run", optimizer="adamw", **keys), "--shrink")
    assert done.returncode == 0, done.stderr
    header, *rows, last = done.stdout.splitlines()
    assert re.search("loss .* gradient norm .* weight difference", header)
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [("1", "ok"), ("2", "ok"), ("3", "ok")]
    assert "matches one process" in last
    assert not (tmp_path / "run").exists()


def test_a_plan_that_forgets_one_small_weight_is_caught_and_the_weight_named(tmp_path):
    """The loss is right, and Adam hides most of a wrong gradient."""
    keys = {"Model.plan": {"partial": [f"blocks.{index}.gain" for index in (0, 1, 2, 4)]}, "Model.dropout": 0.1}
    done = verify(tmp_path, toy_settings(tmp_path / "run", optimizer="adamw", **keys, **layout_keys("mp2")))
    assert done.returncode == 1
    assert "DIFFERS" in done.stdout and "Traceback" not in done.stderr
    assert re.search(r"step 1\..* first parameter that departs is blocks.3.gain.weight", done.stderr.splitlines()[-1])


@pytest.mark.exhaustive
def test_a_module_of_fleets_layers_is_compared_from_the_layouts_first_weights(tmp_path):
    settings = toy_settings(tmp_path / "run", "FleetToy", Model__from_scratch=True, **layout_keys("mp2"))
    done = verify(tmp_path, settings, "--steps", 1)
    assert done.returncode == 0, done.stderr
    assert "depend on the layout" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Pass --nproc"),
        (["--nproc", "2", "--steps", "0"], "--steps is 0"),
        (["--nproc", "2", "--tolerance", "nan"], "--tolerance is nan"),
        (["--nproc", "2", "--max-restarts", "1"], "Drop --max-restarts"),
        (["--nproc", "2", "--shrink"], "smaller with -o"),
    ],
)
def test_wrong_flags_are_refused_before_any_rank_starts(tmp_path, capsys, flags, message):
    assert main(["verify", "-c", write_config(tmp_path / "config.yaml", toy_settings(tmp_path)), *flags]) == 2
    assert message in capsys.readouterr().err
