import random
from pathlib import Path

from ppfleetx.cli.main import main
from ppfleetx.config import get_config
from tests.support.runs import read_metrics, train

PROJECT = Path(__file__).resolve().parents[2] / "projects/distill"


def test_a_shrunken_student_halves_its_held_out_kl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count, tokenizer in [("train", 300, "bpe"), ("held_out", 30, "output/distill/train_tokenizer")]:
        numbers = random.Random(name).choices(range(9), k=count)
        Path(f"{name}.txt").write_text(" ".join(f"{n} comes before {n + 1}." for n in numbers))
        size = ["--vocab-size", "270"] * (tokenizer == "bpe")
        assert not main(
            ["preprocess", f"{name}.txt", "--output", f"output/distill/{name}", "--tokenizer", tokenizer, *size]
        )
    shrunken = ["Engine.max_steps=40", "Model.num_layers=1", "Global.global_batch_size=2"]
    train(get_config(PROJECT / "teacher.yaml", shrunken))
    train(get_config(PROJECT / "student.yaml", [*shrunken, "Engine.eval_freq=4"]))
    curve = [record["kl"] for record in read_metrics("output/distill/student", "eval")]
    assert curve[-1] < curve[0] / 2
