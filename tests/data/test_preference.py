"""The forms of a pair. tests/posttrain/test_preference.py compares the usual ones with TRL."""

import pytest

from ppfleetx.data import PreferenceDataset, Tokenizer
from ppfleetx.errors import DataError
from tests.support.runs import FIXTURES

TOKENIZER = Tokenizer.load(FIXTURES / "llama/model")
END = "<|endoftext|>"
USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "yes"), ("assistant", "no"))
)


def seen(source, **options):
    """Of the first pair: each whole text, and the part of it that is scored."""
    return [
        tuple(TOKENIZER.decode(ids, special_tokens=True) for ids in (tokens, labels[mask > 0]))
        for tokens, _, labels, mask in PreferenceDataset(source, tokenizer=TOKENIZER, **options)[0]
    ]


@pytest.mark.parametrize(
    "row, options",
    [
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, {}),
        ({"prompt": [USER], "chosen": "yes", "rejected": "no"}, {}),
        ({"prompt": "Q", "chosen": "yes", "rejected": "no"}, {"chat": True}),
        ({"chosen": [USER, GOOD], "rejected": [USER, BAD]}, {}),
        ({"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]}, {}),
        ({"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"}, {}),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            {},
        ),
        (
            {"question": "Q", "a": "yes", "b": "no"},
            {"chat": True, "columns": {"prompt": "question", "chosen": "a", "rejected": "b"}},
        ),
    ],
)
def test_each_form_of_a_chat_gives_the_same_pair(row, options, notices):
    assert seen([row], **options) == [(f"u:Q{END}a:{text}{END}", text + END) for text in ("yes", "no")]
    assert not notices


def test_a_spreadsheet_gives_text_as_it_is(tmp_path):
    (tmp_path / "pairs.csv").write_bytes("\ufeffPrompt;Chosen;Rejected\r\n;;\r\nBond:;007;NA\r\n".encode())
    assert seen(tmp_path / "pairs.csv") == [(f"Bond:{text}{END}", text + END) for text in ("007", "NA")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt_ids": [64, 65], "chosen_ids": [66], "rejected_ids": [67, 68]},
        {"chosen_ids": [64, 65, 66], "rejected_ids": [64, 65, 67, 68]},
    ],
)
def test_no_token_is_added_to_ids(row):
    assert seen([row]) == [("abc", "c"), ("abde", "de")]


def test_a_prompt_under_another_name_is_not_lost_silently(notices):
    seen([{"question": "Q", "chosen": "yes", "rejected": "no"}])
    assert "In 1 of 1 rows, there is no prompt" in notices[0]


@pytest.mark.parametrize(
    "row, words",
    [
        ({"prompt": "Q", "good": "yes", "bad": "no"}, "columns: {chosen: good, rejected: bad}"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "after a .prompt."),
        ({"chosen": [USER, GOOD], "rejected": [{**USER, "content": "R"}, BAD]}, "after the same turns"),
        ({"prompt_ids": [1], "chosen_ids": [], "rejected_ids": [2]}, "chosen_ids. must be a list"),
        ({"prompt_ids": [1], "chosen_ids": [-1], "rejected_ids": [2]}, "cannot be negative"),
        ({"prompt": "Q", "chosen": 5, "rejected": "no"}, "chosen"),
    ],
)
def test_a_wrong_row_is_named(row, words):
    with pytest.raises(DataError, match=f"row 1: .*{words}"):
        seen([row])


def test_chats_that_pandas_printed_into_a_csv_are_not_taken_for_text(tmp_path):
    (path := tmp_path / "pairs.csv").write_text(f'prompt,chosen,rejected\n"{[USER]}","{[GOOD]}","{[BAD]}"\n')
    with pytest.raises(DataError, match='line 2: "prompt" holds messages as Python prints them'):
        seen(path)


def test_a_history_beside_a_prompt_is_said_to_be_unread(notices):
    seen([{"prompt": "Q", "chosen": "yes", "rejected": "no", "history": [["a", "b"]]}])
    assert len(notices) == 1 and '"history" is not read' in notices[0]
