import numpy as np
import pytest

from ppfleetx.data.loading.language_batch import read_batch
from ppfleetx.models.common.spec import language_spec


@pytest.mark.parametrize(
    ("positions", "scored", "starts"),
    [
        ([0, 1, 0, 1, 4, 5], 4, [0, 0, 2, 2, 2, 2]),  # The padding counts on from the first row.
        ([1, 1, 0, 1, 2, 3], 6, [0, 0, 2, 2, 2, 2]),  # Padding on the left, as transformers numbers it.
        ([0, 1, 1, 2, 2, 3], 6, None),
        ([0, 1, 2, 0, 0, 0], 3, None),
    ],
)
def test_a_row_begins_only_where_positions_restart_at_zero(positions, scored, starts):
    tokens = np.ones((1, 6), np.int64)
    batch = [tokens, np.array([positions]), tokens, np.arange(6)[None] < scored]
    found = read_batch(batch, language_spec({"vocab_size": 2})).starts
    assert (None if found is None else found[0].tolist()) == starts
