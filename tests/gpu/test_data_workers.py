"""Datasets, transforms and collators that make tensors of their own."""

import itertools
import threading
from dataclasses import dataclass

import numpy as np
import paddle
import pytest

from ppfleetx.config import resolve
from ppfleetx.data.datasets.collate import gpt_collate_fn, pure, shifted_sample
from ppfleetx.data.loading.feed import Feed
from ppfleetx.data.loading.language_batch import last_check
from ppfleetx.distributed import startup
from ppfleetx.errors import DataError
from tests import standin
from tests.support import devices
from tests.support.on_device import on_device, params, run_on
from tests.support.regression import settings

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), dtype="uint8")
SCALED = IMAGES.transpose(0, 3, 1, 2) / 255
accelerators = pytest.mark.parametrize("device", params(["standin"])[1:])


class Images(paddle.io.Dataset):
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return paddle.vision.transforms.ToTensor()(IMAGES[index]), paddle.rand([2])


class ImageStream(paddle.io.IterableDataset):
    def __iter__(self):
        return map(Images().__getitem__, range(len(IMAGES)))


class PureImages(Images):
    @pure
    def __getitem__(self, index):
        return paddle.to_tensor(SCALED[index], "float32")


@dataclass
class Batch:
    images: paddle.Tensor
    noise: list
    half: paddle.Tensor


@dataclass(slots=True, frozen=True)
class Slotted:
    images: paddle.Tensor


@dataclass(slots=True, frozen=True)
class MoreSlotted(Slotted):
    noise: paddle.Tensor


def into_an_object(samples):
    images, noise = zip(*samples, strict=True)
    return Batch(paddle.stack(images), list(noise), paddle.full([], 1.5, "bfloat16"))


def into_slots(samples):
    return MoreSlotted(*(paddle.stack(column) for column in zip(*samples, strict=True)))


def start(folder, device):
    config = settings(folder)
    config["Global"]["device"] = device
    startup.start(config := resolve(config))
    paddle.ones([1]).numpy()  # A model would have used the device before the workers start.
    return config


def first_batch(config, dataset, **options):
    feed = Feed(paddle.io.DataLoader(dataset, batch_size=4, **options), config, training=True)
    try:
        return next(feed.batches(feed.start, epochs=1)).micro_batches[0].batch
    finally:
        feed.close()


@accelerators
@on_device
def test_a_datasets_tensors_reach_the_device_with_the_values_that_a_cpu_run_has(device, tmp_path):
    name = devices.paddle_name(device) + (":0" if device == "gpu" else ":1")
    config = start(tmp_path, name)
    paddle.set_device("cpu")
    cpus_noise, cpus_stream = (first_batch(config, dataset)[1].numpy() for dataset in (Images(), ImageStream()))
    paddle.set_device(name)

    def read(tensor):
        assert str(tensor.place) == f"Place({name})" and paddle.get_device() == name
        return tensor.numpy()

    for workers in (2, 0):
        images, noise = first_batch(config, Images(), num_workers=workers)
        batch = first_batch(config, Images(), num_workers=workers, collate_fn=into_an_object)
        threaded = first_batch(config, PureImages(), num_workers=workers, collate_fn=pure(lambda x: paddle.stack(x)))
        slotted = first_batch(config, Images(), num_workers=workers, collate_fn=into_slots)
        for tensor in (images, batch.images, threaded, slotted.images):
            np.testing.assert_allclose(read(tensor), SCALED, rtol=1e-6)
        assert batch.half.dtype == paddle.bfloat16 and read(batch.half.cast("float32")).tolist() == 1.5
        np.testing.assert_array_equal([read(noise), read(slotted.noise)], [cpus_noise] * 2)
        np.testing.assert_array_equal([read(row) for row in batch.noise], cpus_noise)
    np.testing.assert_array_equal(read(first_batch(config, ImageStream())[1]), cpus_stream)


@accelerators
@on_device
def test_a_dataset_that_lives_on_the_device_needs_no_workers(device, tmp_path):
    config = start(tmp_path, devices.paddle_name(device))
    dataset = paddle.io.TensorDataset([paddle.to_tensor(SCALED)])
    np.testing.assert_array_equal(first_batch(config, dataset)[0].numpy(), SCALED)
    with pytest.raises(DataError, match=r"(?s)TensorDataset.*cannot use the accelerator.*num_workers to 0"):
        first_batch(config, dataset, num_workers=1)


class Numbered(paddle.io.Dataset):
    """Images of a real size that show their index and a random draw."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 17:
            raise OSError("a broken file")
        return np.full((3, 224, 224), index + np.random.rand(), "f4"), np.int64(index)


class Tokens(paddle.io.Dataset):
    def __len__(self):
        return 20

    @pure
    def __getitem__(self, index):
        return shifted_sample(np.full(8, index), np.full(8, index))


def prefetch(folder):
    config = start(folder, standin.NAME + ":1")
    assert config.Global.local_batch_size == 4

    def read(loader, count, position=None):
        feed, copies = Feed(loader, config, training=True), []
        batches = feed.batches(position or feed.start, epochs=1)
        with standin.observing(lambda kind, size: copies.append((kind, size, threading.current_thread()))):
            taken = list(itertools.islice(batches, count))
            feed._workers[0]._next.exception(30)
        return batches, taken, [copy for copy in copies if copy[0] in ("h2d", "d2h")]

    images = paddle.io.DataLoader(Numbered(), batch_size=4, num_workers=2)
    tokens = paddle.io.DataLoader(Tokens(), batch_size=4, collate_fn=gpt_collate_fn)
    for loader, sample_bytes in [(images, 3 * 224 * 224 * 4 + 8), (tokens, 8 * (3 * 8 + 4))]:
        batches, taken, copies = read(loader, 2)
        batches.close()
        assert {kind for kind, _, _ in copies} == {"h2d"}
        assert sum(size for _, size, _ in copies) == 3 * 4 * sample_bytes  # Exactly one batch ahead.
        assert threading.main_thread() not in {thread for _, _, thread in copies}
        assert taken[1].position["samples"] == 8

        batches, (resumed,), _ = read(loader, 1, taken[0].position)
        batches.close()
        for one, other in zip(resumed.micro_batches, taken[1].micro_batches, strict=True):
            assert loader is images or last_check(one.batch) is not None
            assert str(one.batch[0].place) == f"Place({standin.NAME}:1)"
            assert one.batch[0].numpy().reshape(one.samples, -1)[:, -1].astype(int).tolist() == list(one.sample_ids)
            np.testing.assert_array_equal(one.batch[0].numpy(), other.batch[0].numpy())

    batches, taken, _ = read(images, 4)  # The fifth has failed by now, which must not show before it is due.
    assert len(taken) == 4
    with pytest.raises(DataError, match=r"sample 17.*a broken file"):
        next(batches)


@pytest.mark.parametrize("device", params(["standin"])[1:3])
def test_a_thread_uploads_the_next_batch_and_the_position_stays_exact(device, tmp_path):
    run_on(device, prefetch, 1, tmp_path)
