"""The datasets of masked-language pretraining and of classification, and CIFAR-10."""

import json
import pickle
import struct
from collections import Counter

import numpy as np
import pytest

from ppfleetx.data import CIFAR10, ErnieDataset, GlueDataset, MaskedLMDataset, TextClassificationDataset, Tokenizer
from ppfleetx.errors import DataError
from tests.support.encoders import WORDS, save_tokenizer, write_glue

ID = {word: index for index, word in enumerate(WORDS.split())}
SINGLE, MULTI = "single_label_classification", "multi_label_classification"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(save_tokenizer(tmp_path_factory.mktemp("words") / "tokenizer"))


def words(ids):
    return " ".join(WORDS.split()[index] for index in ids)


def unmasked(sample):
    ids = sample["input_ids"].copy()
    ids[sample["label_positions"]] = sample["labels"]
    return ids


def labels_of(dataset):
    return dataset.collate_fn([dataset[index] for index in range(len(dataset))])["labels"].tolist()


# Classification


def test_a_pair_is_cut_from_its_longer_text_and_padded(tokenizer, notices):
    rows = [
        {"text": "the cat is not very good", "text_pair": "Dogs play", "label": 1},
        {"text": "bad", "label": 0},
    ]
    dataset = TextClassificationDataset(rows, max_seq_len=10, tokenizer=tokenizer)
    batch = dataset.collate_fn([dataset[0], dataset[1]])
    assert words(batch["input_ids"][0]) == "[CLS] the cat is not [SEP] dog ##s play [SEP]"
    assert batch["token_type_ids"].tolist() == [[0] * 6 + [1] * 4, [0] * 10]
    assert batch["attention_mask"].tolist() == [[1] * 10, [1] * 3 + [0] * 7]
    assert batch["labels"].tolist() == [1, 0]
    assert notices == ["The data: 1 of 2 rows are cut to max_seq_len (10). The first is row 1."]
    assert len(tokenizer.encode("cat " * 20)) == 22


@pytest.mark.parametrize(
    ("labels", "model", "wanted"),
    [
        (["Good", "bad ", "0"], (["bad", "good"], 2, SINGLE), [1, 0, 0]),
        ([True, "FALSE", 1.0], ([], 2, SINGLE), [1, 0, 1]),
        ([1, "3", 2], (["1", "2", "3"], 3, SINGLE), [0, 2, 1]),
        ([1, "2", "3+"], (["1", "2", "3+"], 3, SINGLE), [0, 1, 2]),
        (["TRUE", True, "false", 1, 2], (["false", "half-true", "true"], 3, SINGLE), [2, 2, 0, 1, 2]),
        ([[True, False]], (["a", "b"], 2, MULTI), [[1, 0]]),
        (["2.5", 4, -1], ([], 1, "regression"), [[2.5], [4], [-1]]),
        ([["b", "a"], [], "b", [1, 0]], (["a", "b"], 2, MULTI), [[1, 1], [0, 0], [0, 1], [1, 0]]),
    ],
)
def test_labels_become_the_models(labels, model, wanted):
    dataset = TextClassificationDataset([{"input_ids": [5], "label": label} for label in labels])
    dataset.number_labels(*model)
    assert labels_of(dataset) == wanted


@pytest.mark.parametrize(
    ("label", "model", "message"),
    [
        (2, ([], 2, SINGLE), "row 2: the label is 2, but the model's classes are 0 to 1"),
        (0.5, ([], 2, SINGLE), "1 for regression"),
        (-1, ([], 2, SINGLE), "the label is -1"),
        ("good", ([], 2, SINGLE), "Model.classes"),
        ("god", (["bad", "good"], 2, SINGLE), "Did you mean good"),
        ("good", ([], 1, "regression"), "regression takes a number"),
        (None, ([], 2, SINGLE), "row 2: the row has no label"),
        (float("nan"), ([], 1, "regression"), "a label is a number"),
    ],
)
def test_a_wrong_label_is_named_with_its_row(label, model, message):
    with pytest.raises(DataError, match=message):
        TextClassificationDataset([{"input_ids": [5], "label": one} for one in (0, label)]).number_labels(*model)


def test_another_column_never_stands_in_for_a_missing_label():
    rows = [{"input_ids": [5], "label": 1, "score": 0}, {"input_ids": [5], "score": 0}]
    for ordered in (rows, rows[::-1]):
        with pytest.raises(DataError, match=r"row 2: .* no label"):
            TextClassificationDataset(ordered)


def test_only_test_data_may_lack_labels():
    for row in ({"input_ids": [5]}, {"input_ids": [5], "label": -1}):
        dataset = TextClassificationDataset([row], mode="Test")
        dataset.number_labels([], 2, SINGLE)
        assert "labels" not in dataset[0]


@pytest.mark.parametrize("release", ["glue", "own"])
@pytest.mark.parametrize("task", ["CoLA", "SST2", "MRPC", "QQP", "STSB", "MNLI", "QNLI", "RTE", "WNLI"])
def test_each_glue_task_gives_its_texts_and_labels(tmp_path, tokenizer, task, release):
    write_glue(tmp_path, task, release)
    dataset = GlueDataset(task, tmp_path, tokenizer=tokenizer)
    second = "" if task in ("CoLA", "SST2") else " a dog [SEP]"
    assert [words(dataset[index]["input_ids"]) for index in (0, 1)] == [
        f'[CLS] " the film is good [SEP]{second}',
        f'[CLS] a bad " cat [SEP]{second}',
    ]
    if task == "STSB":
        dataset.number_labels([], 1, "regression")
    assert labels_of(dataset)[:2] == {"STSB": [[4.25], [0.5]], "MNLI": [2, 1]}.get(task, [1, 0])
    assert len(dataset) == 40


def test_mrpc_in_glues_folder_does_not_train_on_its_dev_rows(tmp_path, tokenizer):
    files = {"train.tsv": "cat", "dev.tsv": "dog", "msr_paraphrase_train.txt": "cat dog"}
    for name, texts in (files | {"msr_paraphrase_test.txt": "film"}).items():
        rows = "".join(f"1\t{text}\tgood\n" for text in texts.split())
        (tmp_path / name).write_text(f"Quality\t#1 String\t#2 String\n{rows}")
    (tmp_path / "test.tsv").write_text("index\t#1 String\t#2 String\n0\tfilm\tgood\n")
    for split, text in [("train", "cat"), ("dev", "dog"), ("test", "film")]:
        dataset = GlueDataset("MRPC", tmp_path, split, tokenizer=tokenizer)
        assert (len(dataset), words(dataset[0]["input_ids"])) == (1, f"[CLS] {text} [SEP] good [SEP]")
        assert labels_of(dataset) == [1]


def test_half_of_a_pair_that_the_model_does_not_see_is_named(tokenizer, notices):
    rows = [{"text": "cat", "Text2": "dog", "source": "film", "label": 0}] * 2
    mapped = TextClassificationDataset(rows, tokenizer=tokenizer, columns={"text_pair": "Text2"})
    assert (words(mapped[0]["input_ids"]), notices) == ("[CLS] cat [SEP] dog [SEP]", [])
    TextClassificationDataset([*rows, {"sentence1": "", "sentence2": "dog", "label": 0}], tokenizer=tokenizer)
    assert notices == [
        'The data: 2 rows have "Text2", which is not read beside "text" unless `columns` names it. The first is row 1.',
        'The data: 1 rows have an empty "sentence1". The first is row 3.',
    ]


def test_a_vocab_txt_is_read_by_its_name_and_says_if_its_capitals_are_lost(tmp_path, notices):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\nCat\n")
    named = Tokenizer.load(tmp_path / "vocab.txt")
    assert named.encode("Cat") == [2, 5, 3] and "do_lower_case" in notices[0]
    assert named.files() == Tokenizer.load(tmp_path).files()
    notices.clear()
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert (Tokenizer.load(tmp_path / "vocab.txt").encode("Cat"), notices) == ([2, 6, 3], [])


def test_a_published_models_order_of_classes_wins(tmp_path, tokenizer, notices):
    write_glue(tmp_path, "MNLI", "own")
    dataset = GlueDataset("MNLI", tmp_path, tokenizer=tokenizer, mode="Eval")
    dataset.number_labels(["CONTRADICTION", "NEUTRAL", "ENTAILMENT"], 3, SINGLE)
    assert labels_of(dataset)[:2] == [0, 1]
    assert "1 rows have the gold_label -" in notices[0]


# Masking


def test_masks_have_berts_proportions_and_change_with_the_epoch(tokenizer):
    rows = [{"text": "the cat is not very good . " * 20}] * 200
    dataset = MaskedLMDataset(rows, tokenizer=tokenizer)
    samples, ids = [dataset[index] for index in range(200)], tokenizer.encode(rows[0]["text"])
    assert all(unmasked(sample).tolist() == ids and len(sample["labels"]) == 21 for sample in samples)
    shown, labels = (
        np.concatenate([one["input_ids"][one["label_positions"]] for one in samples]),
        np.concatenate([one["labels"] for one in samples]),
    )
    assert np.mean(shown == ID["[MASK]"]) == pytest.approx(0.8, abs=0.02)
    assert np.mean(shown == labels) == pytest.approx(0.105, abs=0.02)
    assert labels.min() > ID["[MASK]"] and shown.min() == ID["[MASK]"]
    assert len({position for one in samples for position in one["label_positions"]}) == 140
    for mode, changes in (("Train", True), ("Eval", False)):
        again = MaskedLMDataset(rows[:1], tokenizer=tokenizer, mode=mode)
        assert again[0]["label_positions"].tolist() == samples[0]["label_positions"].tolist()
        again.set_epoch(1)
        assert (again[0]["label_positions"].tolist() != samples[0]["label_positions"].tolist()) == changes


def test_whole_words_are_masked_together(tokenizer):
    dataset = MaskedLMDataset([{"text": "dogs played a playing " * 10}] * 50, whole_words=True, tokenizer=tokenizer)
    for sample in (dataset[index] for index in range(50)):
        chosen, ids = set(sample["label_positions"]), unmasked(sample)
        assert all((at in chosen) == (at - 1 in chosen) for at in range(len(ids)) if words([ids[at]])[0] == "#")


def write_corpus(prefix, documents):
    sentences = [sentence for document in documents for sentence in document]
    np.save(f"{prefix}_ids.npy", np.concatenate(sentences).astype(np.uint16))
    starts = np.cumsum([0, *map(len, documents)])
    np.savez(f"{prefix}_idx.npz", lens=np.array(list(map(len, sentences)), np.int32), docs=starts)
    return prefix


def test_pairs_are_cut_between_sentences_and_swapped_half_of_the_time(tmp_path, tokenizer):
    # Each document has three sentences, of ids that rise.
    corpus = write_corpus(tmp_path / "c", [[[5, 6, 7], [8, 9], [10, 11, 12]]] * 100)
    dataset = ErnieDataset(corpus, [1], 16, short_seq_prob=0, binary_head=True, tokenizer=tokenizer)
    seen = Counter()
    for sample in (dataset[index] for index in range(400)):
        ids, types = unmasked(sample), sample["token_type_ids"]
        first, second = ids[types == 0].tolist(), ids[types == 1].tolist()
        assert (first[0], first[-1], second[-1]) == (2, 3, 3)
        parts = [first[1:-1], second[:-1]][:: -1 if sample["next_sentence_label"] else 1]
        assert parts[0] + parts[1] == list(range(5, 13))
        seen[len(parts[0]), int(sample["next_sentence_label"])] += 1
    assert seen.keys() == {(3, 0), (3, 1), (5, 0), (5, 1)} and min(seen.values()) > 70


def test_a_pass_has_each_token_of_its_split_once(tmp_path, tokenizer):
    random = np.random.default_rng(0)
    documents = [[[2, *random.integers(5, 15, random.integers(3, 90)), 3]] for _ in range(20)]
    corpus = write_corpus(tmp_path / "c", documents)
    for mode, own in (("Train", documents[:15]), ("Eval", documents[15:])):
        samples = list(ErnieDataset(corpus, [3, 1], 16, short_seq_prob=0, tokenizer=tokenizer, mode=mode))
        assert max(len(sample["input_ids"]) for sample in samples) <= 16
        found = Counter(token for sample in samples for token in unmasked(sample)[1:-1].tolist())
        assert found == Counter(token for (document,) in own for token in document[1:-1])


def test_ernies_marked_chinese_characters_are_plain_and_masked_as_words(tmp_path, tokenizer):
    # ##好 and ##坏 are not in the vocabulary, so they follow it in the characters' order.
    word = [ID["好"], ID["##看"], len(ID) + 1]
    dataset = ErnieDataset(write_corpus(tmp_path / "c", [[word * 7]]), [1], 32, max_ngrams=1, tokenizer=tokenizer)
    sample = dataset[0]
    assert words(unmasked(sample)) == f"[CLS] {'好 看 坏 ' * 7}[SEP]"
    assert words(sample["labels"]) == "好 看 坏"
    with pytest.raises(DataError, match="position 1: token 99 is beyond"):
        ErnieDataset(write_corpus(tmp_path / "d", [[[5, 99, 5, 5]]]), [1], short_seq_prob=0, tokenizer=tokenizer)[0]


def test_bad_rows_are_named(tmp_path):
    for row, message in [
        ({"input_ids": [5, 6], "labels": [5]}, "differ in length"),
        ({"input_ids": [5, 1.5], "labels": [5, 5]}, "must be a list of token ids"),
        ({"input_ids": [], "labels": []}, "no tokens"),
        ({"input_ids": [5]}, "masking needs a tokenizer"),
        ({"text": "a cat"}, "needs a tokenizer"),
        ({"input_ids": [5], "labels": [5], "next_sentence_label": 1}, "in every row or in none"),
    ]:
        (tmp_path / "rows.jsonl").write_text(f'{{"input_ids": [5], "labels": [6]}}\n{json.dumps(row)}\n')
        with pytest.raises(DataError, match=f"line 2: .*{message}"):
            MaskedLMDataset(tmp_path / "rows.jsonl")


# CIFAR-10


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as the strings of Python 2, which made the published files."""

    def save_string(self, value):
        raw = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


@pytest.mark.parametrize("pickler", [Python2Pickler, pickle.Pickler])
def test_cifar_gives_its_planes_as_images(tmp_path, pickler):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 2, 3072), np.uint8)
    for index, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        with (tmp_path / name).open("wb") as file:
            pickler(file, 2).dump({"batch_label": name, "labels": [index, 9], "data": pixels[index]})
    training, test = (CIFAR10(tmp_path, mode, ["ToCHWImage"]) for mode in ("train", "Eval"))
    assert (len(training), len(test), training[4][1], test[0][1]) == (10, 2, 2, 5)
    np.testing.assert_array_equal(training[5][0], pixels[2, 1].reshape(3, 32, 32))
    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": Counter()}))
    with pytest.raises(DataError, match="only arrays are read"):
        CIFAR10(tmp_path, "test")
