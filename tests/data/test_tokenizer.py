import json

import pytest
import tokenizers

from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, DataError

SENTENCE = "The lazy 狐狸 \U0001f98a jumps\n\n  twice."


def test_a_trained_tokenizer_writes_any_text(tokenizer):
    assert tokenizer.decode([*tokenizer.encode(SENTENCE), tokenizer.eos_id]) == SENTENCE
    assert tokenizer.decode([tokenizer.eos_id], special_tokens=True) == "<|endoftext|>"
    assert len(tokenizer.encode(" quick brown fox")) < len(" quick brown fox")


def test_it_loads_from_a_file_a_folder_merges_or_a_runs_newest_checkpoint(tokenizer, tokenizer_folder, tmp_path):
    for name in ("merges", "run/epoch_0_step_9", "run/epoch_0_step_10"):
        (tmp_path / name).mkdir(parents=True)
    tokenizer.backend.model.save(str(tmp_path / "merges"))
    tokenizer.backend.save(str(tmp_path / "run/epoch_0_step_10/tokenizer.json"))
    Tokenizer.train(["other"], 260).backend.save(str(tmp_path / "run/epoch_0_step_9/tokenizer.json"))
    for source in (tokenizer_folder, tokenizer_folder / "tokenizer.json", tmp_path / "merges", tmp_path / "run"):
        loaded = Tokenizer.load(source)
        assert (loaded.encode(SENTENCE), loaded.eos_id) == (tokenizer.encode(SENTENCE), tokenizer.eos_id)


def test_saved_truncation_is_off_and_the_models_end_token_is_kept(tokenizer, tmp_path):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_special_tokens(["<stop>"])
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": backend.token_to_id("<stop>")}))
    loaded = Tokenizer.load(tmp_path)
    assert loaded.encode(SENTENCE) == tokenizer.encode(SENTENCE)
    assert json.loads(loaded.files()["tokenizer_config.json"])["eos_token"] == "<stop>"
    assert loaded.agrees_with(tokenizer) and not loaded.agrees_with(Tokenizer.train(["other words"], 270))


def test_a_missing_or_broken_tokenizer_is_one_message(tmp_path):
    assert Tokenizer.find(tmp_path) is None
    with pytest.raises(DataError, match="has no tokenizer"):
        Tokenizer.load(tmp_path)
    with pytest.raises(ConfigError, match="does not exist"):
        Tokenizer.load(tmp_path / "none")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(DataError, match="is not a Hugging Face tokenizer"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for %}", "chat template failed"),
    ],
)
def test_a_template_that_cannot_render_says_why(tokenizer, template, message):
    with pytest.raises(DataError, match=message):
        Tokenizer(tokenizer.backend, {"chat_template": template}).render_chat([{"role": "user", "content": "a"}])


def test_a_template_that_writes_the_date_is_noticed_once(tokenizer, notices):
    messages = [{"role": "user", "content": "a"}]
    assert Tokenizer(tokenizer.backend, {"chat_template": "26 Jul 2024"}).render_chat(messages) == "26 Jul 2024"
    assert not notices
    dated = Tokenizer(tokenizer.backend, {"chat_template": "{{ strftime_now('%Y') }}"})
    assert all(int(dated.render_chat(messages)) >= 2024 for _ in range(2))
    assert ["writes the current date" in text for text in notices] == [True]


@pytest.mark.download
def test_gpt2s_tokenizer_from_the_hub():
    try:
        loaded = Tokenizer.load("distilbert/distilgpt2")
    except ConfigError as error:
        pytest.skip(str(error))
    assert (loaded.encode("Hello world"), loaded.eos_id, loaded.vocab_size) == ([15496, 995], 50256, 50257)


SOURCE = "if x:\n(car).go 1234 e\u0301<|turn|> <mask></s>"
LISTED = {"added_tokens_decoder": {"300": {"content": "<|turn|>", "special": True, "lstrip": True}}}


def saved_as(folder, settings, merges):
    """A tokenizer whose merges cross the places where classes split words differently."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, specials = tokenizers.pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=specials)
    backend.train_from_iterator(
        [":\n", ".go", "1234"] * 9 + ["The quick brown fox jumps over the lazy dog again"], trainer
    )
    assert backend.get_vocab_size() == 300
    backend.model.save(str(folder)) if merges else backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_vocabulary_and_merges_split_text_as_their_class_does(tmp_path):
    def tokens(name):
        loaded = Tokenizer.load(saved_as(tmp_path, {"tokenizer_class": name}, merges=True))
        return [loaded.decode([token], special_tokens=True) for token in loaded.encode("x:\n1234")]

    assert tokens("GPT2Tokenizer") == ["x", ":", "\n", "1234"]
    assert tokens("Qwen2TokenizerFast") == ["x", ":\n", *"1234"]
    assert tokens("RobertaTokenizer") == ["<s>", "x", ":", "\n", "1234", "</s>"]
    with pytest.raises(DataError, match="has a CLIPTokenizer without a tokenizer"):
        tokens("CLIPTokenizer")


@pytest.mark.parametrize("merges", [False, True])
def test_a_token_that_only_the_settings_list_is_matched_whole(tmp_path, merges):
    assert Tokenizer.load(saved_as(tmp_path, LISTED, merges)).encode(" <|turn|>") == [300]


@pytest.mark.exhaustive
@pytest.mark.parametrize("more", [{}, {"add_prefix_space": True}, {"add_bos_token": True, "bos_token": "<s>"}])
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "RobertaTokenizer", "PreTrainedTokenizerFast"])
def test_files_are_read_as_transformers_reads_them(tmp_path, name, more):
    transformers = pytest.importorskip("transformers")
    if name == "RobertaTokenizer" and "add_bos_token" in more:
        more = {}
    settings = {"tokenizer_class": name, "additional_special_tokens": ["<mask>"], **LISTED, **more}
    if name == "RobertaTokenizer":
        settings |= {"unk_token": "<s>", "pad_token": "<s>"}
    saved_as(tmp_path, settings, merges=not name.startswith("PreTrained"))
    assert Tokenizer.load(tmp_path).encode(SOURCE) == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(
        SOURCE
    )
