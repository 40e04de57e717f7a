import json

import pytest

from ppfleetx.cli.main import main
from ppfleetx.generation import Generator, Sampling
from tests.support.decoding import FIXTURES, fixture_model, log_probabilities

LLAMA, WITHOUT_TOKENIZER = str(FIXTURES / "llama/model"), str(FIXTURES / "qwen2/model")


def test_only_the_continuation_is_printed(capsys, tmp_path):
    prompt, (model, tokenizer) = "Héllo [b]", fixture_model("llama")
    ids = tokenizer.encode(prompt)
    for _ in range(12):
        ids.append(log_probabilities(model, ids)[-1].argmax().item())
    (tmp_path / "prompt.txt").write_text(prompt, encoding="utf-16")
    for given in (["--prompt", prompt], ["--prompt-file", str(tmp_path / "prompt.txt")]):
        assert main(["generate", LLAMA, *given, "--max-new-tokens", "12", "--temperature", "0"]) == 0
        assert capsys.readouterr().out == tokenizer.decode(ids[-12:]) + "\n"


def test_a_seeded_chat_is_what_the_library_gives(capsys):
    generator = Generator(*fixture_model("llama"))
    prompt = generator.chat_prompt([{"role": "system", "content": "s"}, {"role": "user", "content": "u"}])
    sampling = Sampling(max_new_tokens=9, temperature=2, top_k=30, top_p=0.9, repetition_penalty=1.3, seed=4)
    flags = "--max-new-tokens 9 --temperature 2 --top-k 30 --top-p 0.9 --repetition-penalty 1.3 --seed 4"
    assert main(["generate", LLAMA, "--chat", "--system", "s", "--prompt", "u", *flags.split()]) == 0
    assert capsys.readouterr().out == generator.generate([prompt], sampling)[0].text + "\n"


def test_a_full_context_is_reported_beside_the_text(notices):
    assert main(["generate", LLAMA, "--prompt", "a" * 64, "--temperature", "0"]) == 0
    assert "context of 64 tokens is full" in notices[-1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([LLAMA], "--prompt"),
        ([LLAMA, "--prompt", "a", "--system", "s"], "needs --chat"),
        ([LLAMA, "--prompt", "a", "--top-p", "2"], "top_p"),
        ([LLAMA, "--prompt", "a", "--chat", "--chat-template-kwargs", "a=b"], "not valid JSON"),
        ([LLAMA, "--prompt", "a", "--max-new-tokens", "-1"], "--max-new-tokens"),
        ([LLAMA, "--prompt", "a", "--device", "abacus"], "Set --device"),
        ([str(FIXTURES / "mixtral/model"), "--prompt", "a", "--quantize", "int8"], "cannot run with 8-bit weights"),
        ([WITHOUT_TOKENIZER, "--prompt", "a"], "--tokenizer"),
        (["./no/such/folder", "--prompt", "a"], "no/such/folder"),
    ],
)
def test_bad_input_exits_with_2(capsys, arguments, words):
    assert main(["generate", *arguments]) == 2
    printed = capsys.readouterr()
    assert (printed.out, words in printed.err) == ("", True)


def test_a_chat_from_a_file_reaches_the_template_with_its_variables_and_stops_with_its_turn(tmp_path, monkeypatch):
    _, tokenizer = fixture_model("llama")
    tokenizer.backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "#"}')
    end = tokenizer.decode([256], special_tokens=True)
    turns = "{% for m in messages %}{{ m.content + end }}{% endfor %}".replace("+ end", f"+ '{end}'")
    (tmp_path / "chat_template.jinja").write_text("{{ enable_thinking }}{{ tools[0].name if tools }}" + turns)
    chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}], "tools": [{"name": "t"}]}
    (tmp_path / "chat.json").write_text(json.dumps(chat))
    asked = []
    monkeypatch.setattr(Generator, "pieces", lambda _, completion: asked.append(completion) or ())
    flags = ["--messages", str(tmp_path / "chat.json"), "--chat-template-kwargs", '{"enable_thinking": false}']
    assert main(["generate", WITHOUT_TOKENIZER, "--tokenizer", str(tmp_path), *flags]) == 0
    assert tokenizer.decode(asked[0].prompt_ids, special_tokens=True) == f"Falsethi{end}"
    asked[0].advance(256, None)
    assert asked[0].finish_reason == "stop"
