"""`PromptDataset` and `DistillDataset` must ask what `JsonlDataset` teaches the model to answer."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppfleetx.data import DistillDataset, JsonlDataset, PromptDataset, Tokenizer
from ppfleetx.errors import DataError

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role + ':' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QUESTION, ANSWER = {"role": "user", "content": "fox"}, {"role": "assistant", "content": "dog"}


@pytest.fixture(scope="module")
def chatting(tokenizer):
    return Tokenizer(tokenizer.backend, {"chat_template": TEMPLATE})


def test_a_rows_tools_are_in_its_prompt(write_rows, chatting):
    tools, asked = {"tools": [{"name": "jump"}]}, "jump;user:fox<|endoftext|>assistant:"
    questions = write_rows([{"messages": [QUESTION], **tools}, {"prompt": "fox", **tools}])
    answered = write_rows([{"messages": [QUESTION, ANSWER], **tools}], "answered.jsonl")
    prompts = [
        *PromptDataset(questions, chat=True, tokenizer=chatting),
        *(row.student.prompt for row in DistillDataset([questions, answered], chat=True, tokenizer=chatting)),
    ]
    assert [chatting.decode(prompt.token_ids, special_tokens=True) for prompt in prompts] == [asked] * 5
    assert chatting.decode(JsonlDataset(answered, tokenizer=chatting)[0][0], special_tokens=True).startswith(asked)


def test_padding_is_no_part_of_a_prompt(write_rows):
    path = write_rows([{"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1]}])
    assert PromptDataset(path)[0].token_ids == DistillDataset(path)[0].student.prompt.token_ids == (5, 6)


@pytest.mark.parametrize("kind", [PromptDataset, DistillDataset])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, 'the row has the fields "question", but needs'),
        ({"prompt": "a", "input_ids": [1]}, "a row needs one of"),
        ({"prompt": "a"}, "a row of text needs a tokenizer"),
        ({"input_ids": [1, -1]}, "the prompt must have"),
        ({"input_ids": [1], "attention_mask": [1, 1]}, '"attention_mask" must be as long'),
    ],
)
def test_a_broken_row_is_named_once_by_file_and_line(write_rows, kind, row, message):
    path = write_rows([{"input_ids": [1]}, row])
    with pytest.raises(DataError, match="^" + re.escape(f"{path}, line 2: {message}")):
        kind(path)


TURNS = st.lists(st.sampled_from([QUESTION, ANSWER, {"role": "user"}, "a"]), max_size=3)
VALUES = st.sampled_from([None, "", "fox", 3, [1, 2], [-100, 2], [0, 1], {}]) | TURNS
FIELDS = ["prompt", "response", "messages", "input_ids", "labels", "attention_mask", "tools"]
FIELDS += ["teacher_prompt", "teacher_input_ids", "teacher_labels"]


@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3), st.booleans())
def test_any_row_gives_a_prompt_or_our_error(tmp_path_factory, chatting, row, chat):
    path = tmp_path_factory.getbasetemp() / "prompt.jsonl"
    path.write_text(json.dumps(row))
    for kind in (PromptDataset, DistillDataset):
        try:
            kind(path, chat=chat, tokenizer=chatting).check_fits(chatting.vocab_size, None)
        except DataError as error:
            assert "line 1" in str(error)
