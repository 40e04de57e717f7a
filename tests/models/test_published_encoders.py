"""Real encoders from the hub, against transformers, on padded batches."""

import json
import shutil

import numpy as np
import paddle
import pytest

from ppfleetx.data import TextClassificationDataset, Tokenizer
from ppfleetx.data.download import locate
from ppfleetx.models.hf.convert import convert_to_hf
from tests.models.helpers import engine_for, module_for
from tests.support.encoders import recipe

pytestmark = pytest.mark.download
BERT, RERANKER = "google-bert/bert-base-uncased", "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [
    ("How many people live in Berlin?", "Berlin has a population of 3,520,031 in an area of 891.82 square kilometres."),
    ("How many people live in Berlin?", "Cafés, 博物馆 and naïve art."),
    ("The capital of France is [MASK].", "It lies on the Seine. " * 120),
]


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def their_batch(transformers, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, truncation=True, return_tensors="pt")


def test_bert_gives_the_logits_of_every_token(tmp_path, transformers, notices):
    batch = their_batch(transformers, BERT)
    wanted = transformers.AutoModelForMaskedLM.from_pretrained(BERT).requires_grad_(False)(**batch).logits.numpy()
    module = module_for(recipe(tmp_path, "bert_masked", pretrained=BERT))
    with paddle.no_grad():
        logits = module(**{name: paddle.to_tensor(part.numpy()) for name, part in batch.items()})["logits"].numpy()
    print(f"{logits.shape}: largest difference {np.abs(logits - wanted).max():.1e} of {np.abs(wanted).max():.1f}")
    np.testing.assert_allclose(logits, wanted, atol=1e-3, rtol=0)
    assert module.tokenizer.decode([logits[2, 6].argmax()]) == "paris" and notices == []


def test_a_reranker_gives_the_scores_and_converts_back(tmp_path, transformers):
    batch, kind = their_batch(transformers, RERANKER), transformers.AutoModelForSequenceClassification
    wanted = kind.from_pretrained(RERANKER).requires_grad_(False)(**batch).logits.numpy()[:, 0]
    (path := tmp_path / "rows.json").write_text(json.dumps([{"text": a, "text_pair": b} for a, b in PAIRS]))
    config = recipe(tmp_path, "bert_classes", pretrained=RERANKER)
    config["Global"]["micro_batch_size"], config["Data"]["Test"]["dataset"]["path"] = 8, str(path)
    scores = [row["score"] for row in engine_for(config, "predict").predict()]
    print(f"{scores}: largest difference {np.abs(scores - wanted).max():.1e}")
    np.testing.assert_allclose(scores, wanted, atol=1e-4, rtol=0)
    convert_to_hf(RERANKER, out := tmp_path / "hf")
    original, copy = (kind.from_pretrained(source).state_dict() for source in (RERANKER, out))
    assert original.keys() == copy.keys() and all(copy[name].equal(value) for name, value in original.items())
    assert all(part.equal(batch[name]) for name, part in their_batch(transformers, out).items())


def test_a_vocabulary_alone_tokenizes_alike_here_and_saved(tmp_path, transformers):
    shutil.copy(locate(BERT, ["vocab.txt"]) / "vocab.txt", tmp_path)
    wanted = their_batch(transformers, BERT)
    for index, source in enumerate([tmp_path, BERT]):
        rows = [{"text": text, "text_pair": pair} for text, pair in PAIRS]
        dataset = TextClassificationDataset(rows, tokenizer=source, mode="Test")
        batch = dataset.collate_fn([dataset[row] for row in range(len(rows))])
        (saved := tmp_path / str(index)).mkdir()
        for name, content in Tokenizer.load(source).files().items():
            (saved / name).write_bytes(content)
        theirs = transformers.AutoTokenizer.from_pretrained(saved)
        again = theirs(*map(list, zip(*PAIRS, strict=True)), padding=True, truncation=True, max_length=512)
        for name, part in wanted.items():
            assert batch[name].tolist() == part.tolist() == again[name], name
