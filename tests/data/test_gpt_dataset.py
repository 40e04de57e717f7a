import json
import struct
from pathlib import Path

import numpy as np
import pytest

from ppfleetx.config import resolve
from ppfleetx.core import EagerEngine
from ppfleetx.data import GPTDataset, Tokenizer, build_dataloader
from ppfleetx.data.datasets import gpt
from ppfleetx.errors import DataError
from ppfleetx.models import build_module
from tests.support.feeding import field, flat, read
from tests.support.runs import tiny_config


def save(prefix, ids, lens=None):
    """Written by NumPy alone, as PaddleFleetX's are."""
    lens = np.array([len(ids)] if lens is None else lens, np.int32)
    np.save(f"{prefix}_ids.npy", ids)
    np.savez(f"{prefix}_idx.npz", lens=lens, docs=np.arange(len(lens) + 1))
    return str(prefix)


@pytest.fixture
def corpus(tmp_path):
    """Ten documents of 21 tokens; a token is its own position."""
    return save(tmp_path / "a", np.arange(210, dtype=np.uint16), [21] * 10)


def starts(dataset, indices=None):
    return [int(dataset[index][0][0]) for index in indices or range(len(dataset))]


def test_each_mode_has_windows_over_its_own_documents(corpus, tmp_path):
    train, evaluation, test = (GPTDataset(tmp_path, [7, 2, 1], 4, mode=mode) for mode in ("Train", "Eval", "Test"))
    assert sorted(starts(train)) == list(range(0, 143, 4)) != starts(train)
    assert sorted(starts(evaluation)) == list(range(147, 185, 4))
    assert starts(test) == list(range(189, 206, 4)) and len(test[0]) == 2
    tokens, positions, labels, mask = train[0]
    assert (labels == tokens + 1).all() and positions.tolist() == [0, 1, 2, 3] and mask.tolist() == [1] * 4
    assert (tokens.dtype, labels.dtype, mask.dtype) == ("int64", "int64", "float32")


def test_every_pass_is_another_shuffle_whatever_the_length_of_the_run(corpus):
    dataset = GPTDataset(corpus, [1], 4)
    first, later = starts(dataset), starts(dataset, range(52 * 10**9, 52 * 10**9 + 52))
    assert sorted(first) == sorted(later) and first != later
    assert starts(GPTDataset(corpus, [1], 4, num_samples=70))[:52] == first
    assert starts(GPTDataset(corpus, [1], 4, seed=1)) != first


def test_it_repeats_in_step_mode_and_has_epochs_in_epoch_mode(corpus):
    def batches(workers, **engine):
        dataset = {"name": "GPTDataset", "input_dir": corpus, "split": [1, 0, 0], "max_seq_len": 20}
        section = {"dataset": dataset, "loader": {"num_workers": workers}}
        config = resolve({"Global": {"global_batch_size": 4}, "Engine": engine, "Data": {"Train": section}})
        return field(read(build_dataloader(config.Data, "Train"), config, epochs=2, limit=7))

    steps, epochs = batches(2, max_steps=3), batches(0, run_mode="epoch")
    assert list(map(len, steps)) == [4] * 7 and list(map(len, epochs)) == [4, 4, 2] * 2
    assert flat(steps)[:20] == flat(epochs)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_the_older_single_file_reads_the_same(corpus, tmp_path, write):
    write(tmp_path / "old_ids.npz", ids=np.arange(210, dtype=np.int32), lens=np.full(10, 21))
    np.testing.assert_equal(*(list(GPTDataset(source, [8, 2], 4)) for source in (corpus, tmp_path / "old")))


def test_what_follows_the_end_of_a_document_has_no_loss(tmp_path):
    save(tmp_path / "gpt2", np.array([5, 50256, 6, 7, 50256], np.uint16), [2, 3])
    assert GPTDataset(tmp_path, [1], 4)[0][3].tolist() == [1, 0, 1, 1]
    assert GPTDataset(tmp_path, [1], 4, eos_id=6)[0][3].tolist() == [1, 1, 0, 1]


def test_a_blend_keeps_its_weights_at_every_point_and_goes_through_each_corpus_evenly(tmp_path):
    sources = [save(tmp_path / f"{n}", np.arange(size) + 1000 * n) for n, size in enumerate([41, 21, 81])]
    drawn = np.array(starts(GPTDataset(sources, [1], 2, weights=[0.5, 0.3, 0.2]), range(200)))
    for number, (weight, windows) in enumerate([(0.5, 20), (0.3, 10), (0.2, 40)]):
        chosen = drawn // 1000 == number
        assert np.abs(chosen.cumsum() - weight * np.arange(1, 201)).max() < 2
        assert set(np.unique(drawn[chosen], return_counts=True)[1]) == {weight * 200 / windows}
    for dataset in (GPTDataset(sources, [1], 2), GPTDataset(sources, [0, 1], 2, mode="Eval", weights=[1, 0, 0])):
        assert len(set(starts(dataset))) == len(dataset) == 70


def test_corpora_of_different_tokenizers_are_not_blended(tmp_path, tokenizer):
    for name, made_with in [("a", tokenizer), ("b", Tokenizer.train(["other words"], 270))]:
        save(tmp_path / name, np.arange(9))
        (tmp_path / f"{name}_tokenizer").mkdir()
        made_with.backend.save(str(tmp_path / f"{name}_tokenizer/tokenizer.json"))
    with pytest.raises(DataError, match="different tokenizers"):
        GPTDataset([tmp_path / "a", tmp_path / "b"], [1], 2)


def test_a_single_document_is_split_by_tokens_and_a_second_corpus_is_mentioned(tmp_path, notices):
    for name in "ab":
        save(tmp_path / name, np.arange(100))
    assert max(starts(GPTDataset(tmp_path, [9, 1], 16))) + 16 < 90
    assert GPTDataset(tmp_path, [9, 1], 16, mode="Eval")[0][2].tolist() == list(range(91, 100))
    assert "only the first, a," in notices[0] and "split by tokens" in notices[1]


def test_what_does_not_fit_the_model_is_refused_at_the_start_or_when_it_is_read(corpus, monkeypatch):
    dataset = GPTDataset(corpus, [1], 4)
    with pytest.raises(DataError, match="max_seq_len is 4, but the model has 3"):
        dataset.check_fits(210, 3)
    with pytest.raises(DataError, match=r"a_ids\.npy, position 209: token 209 is beyond"):
        dataset.check_fits(200, 4)
    monkeypatch.setattr(gpt, "_TOKENS_CHECKED_AT_START", 0)
    dataset.check_fits(200, 4)
    with pytest.raises(DataError, match="is beyond the model's vocabulary of 200"):
        list(dataset)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "a_idx.npz").unlink(), r"a_idx\.npz is missing"),
        (lambda folder: (folder / "a_ids.npy").unlink(), "holds no PREFIX_ids"),
        (lambda folder: (folder / "a_ids.npy").write_bytes(b""), "cannot be read as a corpus"),
        (lambda folder: (folder / "a_idx.npz").write_bytes(b"text"), "cannot be read as a corpus"),
        (lambda folder: (folder / "a_ids.npy").write_bytes((folder / "a_ids.npy").read_bytes()[:-2]), "cut short"),
        (lambda folder: save(folder / "a", np.array([{}], object)), "one row of integers"),
        (lambda folder: save(folder / "a", np.arange(9), [4]), "do not belong together"),
        (lambda folder: save(folder / "a", np.arange(4)), "a sample needs 5"),
        (lambda folder: save(folder / "a", np.arange(0), []), "a sample needs 5"),
    ],
)
def test_a_damaged_corpus_is_one_message(corpus, tmp_path, damage, message):
    damage(tmp_path)
    with pytest.raises(DataError, match=message):
        GPTDataset(tmp_path, [1], 4)


def save_for_megatron(prefix, documents, dtype, code):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + starts.tobytes() + firsts.tobytes())
    Path(f"{prefix}.bin").write_bytes(np.concatenate(sequences).tobytes())


@pytest.mark.parametrize("dtype, code", [("<u2", 8), ("<i4", 4)])
def test_megatrons_files_give_the_samples_of_ours(corpus, tmp_path, dtype, code):
    (folder := tmp_path / "megatron").mkdir()
    documents = [np.split(ids, [5] * (ids[0] % 2)) for ids in np.arange(210).reshape(10, 21)]
    save_for_megatron(folder / "web.v2_text_document", documents, dtype, code)
    for source in (folder, *(folder / f"web.v2_text_document{ending}" for ending in ("", ".bin", ".idx"))):
        for mode in ("Train", "Eval", "Test"):
            theirs, ours = (GPTDataset(path, [7, 2, 1], 4, mode=mode) for path in (source, corpus))
            np.testing.assert_array_equal(list(theirs), list(ours))


@pytest.mark.parametrize("ending, size", [(".bin", 100), (".idx", 60), (".idx", 5), (".idx", None), (".bin", None)])
def test_megatrons_files_are_refused_when_cut_short_or_missing(tmp_path, ending, size):
    save_for_megatron(tmp_path / "web", [[range(20)]] * 9, "<u2", 8)
    path = tmp_path / f"web{ending}"
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DataError, match=f"web{ending}.*ake both files again"):
        GPTDataset(tmp_path / "web", [1], 4)


def test_separate_documents_have_the_loss_that_each_has_alone(tmp_path):
    documents = [[5, 6, 7, 1], [1], [8, 9, 3, 4, 2, 1], [7, 7, 5]]
    corpus = save(tmp_path / "a", np.concatenate(documents).astype(np.uint16), list(map(len, documents)))
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents if len(ids) > 1))

    def loss(**dataset):
        config = tiny_config(tmp_path / "run", Data__Eval={"dataset": dataset})
        return EagerEngine(config, build_module(config), mode="eval").evaluate()["loss"]

    windows = {"name": "GPTDataset", "input_dir": corpus, "split": [0, 1], "max_seq_len": 13, "eos_id": 1}
    alone = loss(name="JsonlDataset", path=str(rows), max_seq_len=16)
    assert loss(**windows, separate_documents=True) == pytest.approx(alone, rel=1e-6)
    assert loss(**windows) != pytest.approx(alone, rel=1e-4)
