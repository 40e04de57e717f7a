import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.generation.completion import TextStream

ALPHABET = "ab é中🙂\n"
BYTE_LEVEL = Tokenizer.train(["ab é中🙂 a中b🙂é"] * 3, 266)


def sentencepiece_like():
    """Like Llama 2's: a mark for spaces that is dropped at the start, and unknown characters as bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend, normalizers, decoders = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return Tokenizer(backend)


SENTENCEPIECE = sentencepiece_like()


def pieces_of(decode, prompt, tokens, stop=()):
    stream, pieces = TextStream(decode, prompt, stop), []
    for token in tokens:
        if not stream.stopped:
            pieces.append(stream.add(token))
    return [*pieces, stream.finish()]


@given(st.sampled_from([BYTE_LEVEL, SENTENCEPIECE]), st.text(ALPHABET, min_size=1), st.data())
def test_pieces_are_whole_characters_and_continue_the_prompt(tokenizer, text, data):
    ids = tokenizer.encode(text)
    cuts = [cut for cut in range(1, len(ids) + 1) if "\ufffd" not in tokenizer.decode(ids[:cut])]
    cut = data.draw(st.sampled_from(cuts))
    assert tokenizer.decode(ids[:cut]) + "".join(pieces_of(tokenizer.decode, ids[:cut], ids[cut:])) == text


@given(st.lists(st.integers(0, BYTE_LEVEL.vocab_size - 1)))
def test_any_tokens_read_as_they_do_all_at_once(tokens):
    assert "".join(pieces_of(BYTE_LEVEL.decode, [], tokens)) == BYTE_LEVEL.decode(tokens)


@given(st.text("ab🙂"), st.text("ab🙂", min_size=1, max_size=4))
def test_nothing_of_a_stop_string_is_released(text, stop):
    assert "".join(pieces_of(BYTE_LEVEL.decode, [], BYTE_LEVEL.encode(text), [stop])) == text.partition(stop)[0]


def test_the_work_for_a_token_does_not_grow():
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return BYTE_LEVEL.decode(ids)

    ids = BYTE_LEVEL.encode(ALPHABET * 100)
    pieces_of(decode, ids, ids)
    assert max(lengths) <= 12


def test_a_stop_string_may_hold_a_special_token_which_is_never_shown():
    def text(written, stop):
        stream = TextStream(BYTE_LEVEL.decode, [], [stop], BYTE_LEVEL.special_tokens)
        pieces = (stream.add(token) for token in BYTE_LEVEL.encode(written) if not stream.stopped)
        return "".join(pieces) + stream.finish()

    end = "<|endoftext|>"
    assert text(f"ab{end}中", end) == "ab"
    assert text(f"a{end}b{end}中a", f"{end}中") == "ab"
    assert text(f"a{end}", f"{end}中") == text(f"a{end}", "text") == "a"
