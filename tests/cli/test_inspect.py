import json

import pytest
import yaml

from ppfleetx.cli.main import main
from tests.support.runs import FIXTURES

END = "<|endoftext|>"


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(rows, *flags, status=0, **dataset):
        (tmp_path / "rows.json").write_text(json.dumps(rows, indent=0))
        config = {
            "Global": {"global_batch_size": 2},
            "Model": {"pretrained": str(FIXTURES / "llama/model")},
            "Data": {"Train": {"dataset": {"name": "JsonlDataset", "path": str(tmp_path / "rows.json"), **dataset}}},
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        assert main(["inspect", "-c", str(tmp_path / "config.yaml"), *flags]) == status
        return "".join(capsys.readouterr())

    return run


def test_samples_are_shown_with_their_loss_and_the_rows_are_counted(inspect):
    rows = [{"prompt": "é\x1b[2J", "response": "中"}, {"text": "abc"}, {"prompt": "a" * 20, "response": "b"}]
    shown = inspect(rows, "--samples", "2", max_seq_len=12)
    assert f"sample 0: 10 tokens, 4 with loss\né\\x1b[2J⟦中{END}⟧\n" in shown
    assert f"a⟦bc{END}⟧" in shown and "sample 2" not in shown
    assert "Length: shortest 4, median 10, 95th percentile 12, longest 12\nTokens: 26, 7 with loss (26.9%)" in shown
    assert "Cut rows: 1, losing 10 tokens" in shown and "Rows without a target: 1. The first is" in shown
    assert f"256 loss '{END}'" in inspect(rows, "--index", "1", "--tokens")
    assert "only samples 0 to 2" in inspect(rows, "--index", "3", status=2)
    assert "no Data.Eval" in inspect(rows, "--mode", "Eval", status=2)


def test_a_classifiers_text_is_shown_with_its_label(inspect):
    assert "2 tokens\nab\nlabels: 3\n" in inspect([{"text": "ab", "label": 3}], name="TextClassificationDataset")


def test_prompts_and_a_teachers_side_are_shown(inspect):
    rows = [{"prompt": "ab", "response": "c", "teacher_prompt": "xyz"}]
    assert "sample 0: 2 tokens\nab\n" in inspect(rows, name="PromptDataset")
    shown = inspect(rows, name="DistillDataset")
    assert (
        f"student: 4 tokens, 2 with loss\nab⟦c{END}⟧" in shown
        and f"teacher: 5 tokens, 2 with loss\nxyz⟦c{END}⟧" in shown
    )


def test_both_answers_of_a_pair_are_shown(inspect):
    shown = inspect([{"prompt": "ab", "chosen": "c", "rejected": "defg"}], name="PreferenceDataset", max_seq_len=5)
    assert f"chosen: 4 tokens, 2 with loss\nab⟦c{END}⟧" in shown and "rejected: 5 tokens, 3 with loss\nab⟦def⟧" in shown
    assert "Cut answers: 1, losing 2 tokens" in shown
