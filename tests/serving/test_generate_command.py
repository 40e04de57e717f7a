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
        ([LLAMA, "--prompt", "a", "--max-new-tokens", "-1"], "--max-new-tokens"),
        ([LLAMA, "--prompt", "a", "--device", "abacus"], "Set --device"),
        ([WITHOUT_TOKENIZER, "--prompt", "a"], "--tokenizer"),
        (["./no/such/folder", "--prompt", "a"], "no/such/folder"),
    ],
)
def test_bad_input_exits_with_2(capsys, arguments, words):
    assert main(["generate", *arguments]) == 2
    printed = capsys.readouterr()
    assert (printed.out, words in printed.err) == ("", True)
