import numpy as np
import paddle
import pytest

from ppfleetx.data import build_dataloader
from ppfleetx.errors import ConfigError, DataError
from tests.support.feeding import feed_config, field, flat, read

OWN = """
import numpy as np
import paddle

class Drawn:
    def __init__(self, length):
        self.values = np.random.randint(0, 10**9, length)
    def __len__(self):
        return len(self.values)
    def __getitem__(self, index):
        return index, self.values[index]

def counting(length):
    return [(index, 0) for index in range(length)]

class Lengthless(paddle.io.Dataset):
    def __init__(self, length): ...

class Scaled:
    def __init__(self, factor):
        self.factor = factor
    def __call__(self, samples):
        return [np.array([index for index, _ in samples]) * self.factor]
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    file = tmp_path_factory.mktemp("own") / "own_data.py"
    file.write_text(OWN)
    return file


def batches(name, length=8, mode="Train", **sections):
    config = feed_config(4, Data={mode: {"dataset": {"name": name, "length": length}, **sections}})
    return read(build_dataloader(config.Data, mode), config)


def test_only_training_is_shuffled_unless_the_sampler_says_otherwise(own):
    straight = list(range(8))
    assert sorted(shuffled := flat(field(batches(f"{own}:counting")))) == straight != shuffled
    assert flat(field(batches(f"{own}:counting", mode="Eval"))) == straight
    assert flat(field(batches(f"{own}:counting", sampler={"shuffle": False}))) == straight


def test_a_collator_is_built_from_its_arguments(own):
    first, _ = batches(f"{own}:counting", mode="Eval", loader={"collate_fn": {"name": f"{own}:Scaled", "factor": 3}})
    assert isinstance(first.micro_batches[0].batch[0], paddle.Tensor) and field([first]) == [[0, 3, 6, 9]]


def test_a_dataset_that_is_drawn_at_random_is_the_same_whatever_was_drawn_before(own):
    first = field(batches(f"{own}:Drawn"), 1)
    np.random.rand()
    assert field(batches(f"{own}:Drawn"), 1) == first


def test_a_dataset_that_cannot_be_built_or_measured_is_one_message(own):
    with pytest.raises(DataError, match=r"Drawn could not be built: ValueError: negative .*own_data\.py, line 7"):
        batches(f"{own}:Drawn", -1)
    with pytest.raises(DataError, match="Lengthless could not give its length"):
        batches(f"{own}:Lengthless")
    with pytest.raises(ConfigError, match="is no dataset"):
        build_dataloader({"Train": {"dataset": {"name": f"{own}:Scaled", "factor": 1}}}, "Train")
