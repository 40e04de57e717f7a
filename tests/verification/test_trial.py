import contextlib

import numpy as np

from ppfleetx.config import resolve
from ppfleetx.verification.trial import Trial
from tests.support.regression import Points, Regression, descend, in_batches, loader, settings


class TwiceABatch(Regression):
    def build_dataloader(self, mode):
        return loader(Points(4))

    def run_update(self, learner, batch):
        learner.update(batch)
        return learner.update(batch)


def test_a_trial_takes_the_step_that_training_would(tmp_path):
    trial = Trial(resolve({**settings(tmp_path), "Model": {"module": f"{__file__}:TwiceABatch"}}))
    with contextlib.closing(trial.outcomes()) as outcomes:
        weight = next(outcomes).weights["weight"]
    np.testing.assert_allclose(weight, descend(in_batches(Points(4), 4) * 2, [0.1] * 2)[0], rtol=1e-5)
