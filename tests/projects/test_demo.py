import collections
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

DEMO = Path(__file__).resolve().parents[2] / "projects/demo/run.py"


@pytest.mark.exhaustive
def test_a_shrunken_demo_goes_from_text_to_text(tmp_path):
    shrunken = ["Engine.max_steps=20", "Model.hidden_size=24", "Model.num_layers=1", "Global.global_batch_size=4"]
    flags = ["--documents", "30", "--output", "my demo", *(part for each in shrunken for part in ("-o", each))]
    done = subprocess.run([sys.executable, DEMO, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    loss, entropy = (float(figure) for figure in re.findall(r"([\d.]+) nats a token", done.stdout))
    ids = np.load(tmp_path / "my demo/corpus_ids.npy").tolist()
    shares = [count / len(ids) for count in collections.Counter(ids).values()]
    assert entropy == pytest.approx(-sum(share * math.log(share) for share in shares), abs=0.005)
    assert loss < math.log(4096) - 0.2
    assert re.search(r'\nThe "for" statement\s*\S', done.stdout.partition("\nHeld-out")[0])
