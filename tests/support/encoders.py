"""Runs on the tiny encoders and classifiers of tests/fixtures/make_encoders.py, and a small WordPiece tokenizer."""

from safetensors.numpy import load_file

from tests.support.runs import FIXTURES, default_device

NAMES = ["bert_masked", "ernie_pretraining", "bert_classes", "ernie_scores", "llama_classes", "gpt2_labels"]
WORDS = '[PAD] [UNK] [CLS] [SEP] [MASK] a the cat dog film good bad is not very play ##s ##ed ##ing . " 好 坏 看 ##看'


def folder(name):
    return FIXTURES / "encoders" / name / "model"


def expected(name):
    return load_file(folder(name).parent / "expected.safetensors")


def recipe(output, name, /, layout=None, **model):
    """One step of SGD at a rate of 1, after which a weight has changed by its gradient."""
    masks = name.endswith(("masked", "pretraining"))
    rows = str(folder(name).parent / "rows.jsonl")
    data = {"dataset": {"name": "MaskedLMDataset" if masks else "TextClassificationDataset", "path": rows}}
    keys = {"module": "MaskedLMModule" if masks else "SequenceClassificationModule", "pretrained": str(folder(name))}
    return {
        "Global": {"device": default_device(), "global_batch_size": 8, "micro_batch_size": 2},
        "Engine": {"max_steps": 1, "save_load": {"output_dir": str(output)}},
        "Model": keys | ({"binary_head": True} if name.endswith("pretraining") else {}) | model,
        "Data": {"Train": data, "Eval": data, "Test": data},
        "Optimizer": {"name": "SGD", "lr": 1.0},
        "Distributed": layout or {},
    }


def save_tokenizer(place):
    place.mkdir(parents=True)
    (place / "vocab.txt").write_text(WORDS.replace(" ", "\r\n") + "\r\n", encoding="utf-8-sig")
    return str(place)


_MNLI = "sentence1_binary_parse|sentence2_binary_parse|sentence1_parse|sentence2_parse|sentence1|sentence2|label1"
_ENTAILS = ("not_entailment", "entailment")
# Each task's columns, its two labels, and the files of the corpus's own release.
_GLUE = {
    "CoLA": ("source|label|mark|sentence", "10", "raw/in_domain_train.tsv raw/in_domain_dev.tsv"),
    "SST2": ("sentence|label", "10", None),
    "MRPC": ("Quality|#1 ID|#2 ID|#1 String|#2 String", "10", "msr_paraphrase_train.txt msr_paraphrase_test.txt"),
    "QQP": ("id|qid1|qid2|question1|question2|is_duplicate", "10", None),
    "STSB": ("index|genre|filename|year|old_index|source1|source2|sentence1|sentence2|score", ("4.250", "0.5"), None),
    "MNLI": (
        f"gold_label|{_MNLI}",
        ("contradiction", "neutral"),
        "multinli_1.0_train.txt multinli_1.0_dev_matched.txt",
    ),
    "QNLI": ("index|question|sentence|label", _ENTAILS, None),
    "RTE": ("index|sentence1|sentence2|label", _ENTAILS, None),
    "WNLI": ("index|sentence1|sentence2|label", "10", None),
}


def write_glue(root, task, release="glue"):
    """Made-up rows in the task's columns. Their quotes do not pair up, as in the real files."""
    columns, labels, own_files = _GLUE[task]
    names = columns.split("|")
    first = next(name for name in names if name in ("sentence", "sentence1", "question", "question1", "#1 String"))
    second = next((name for name in names[names.index(first) + 1 :] if name[:3] in ("sen", "que", "#2 ")), None)

    def line(text, label):
        cells = {first: text, second: "a dog", "mark": ""}
        cells |= dict.fromkeys(["label", "gold_label", "Quality", "is_duplicate", "score"], label)
        return "\t".join(cells.get(name, "7") for name in names)

    lines = [line('" the film is good', labels[0]), line('a bad " cat', labels[1])] * 20
    lines = ["\t".join(names)] * (task != "CoLA") + lines + [line("cat", "-")] * (task == "MNLI")
    files = own_files if release == "own" and own_files else f"train.tsv dev{'_matched' * (task == 'MNLI')}.tsv"
    for name in files.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("\n".join(lines) + "\n", encoding="utf-8-sig" if task == "MRPC" else "utf-8")
    return str(root)
