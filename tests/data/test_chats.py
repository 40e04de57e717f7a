"""Which text a chat gives, and which of it carries loss, for a small template of each kind that is published."""

import csv
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

from ppfleetx.data import DistillDataset, JsonlDataset, PromptDataset, Tokenizer
from ppfleetx.errors import DataError

PROMPT = "{% if add_generation_prompt %}<|open|>assistant: {% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
TOOLS = "{% for t in tools or [] %}[{{ t.name }}]{% endfor %}"


def template(body="{{ m.content }}" + CALLS, end="<|shut|>\n", prompt=PROMPT):
    return TOOLS + "{% for m in messages %}<|open|>{{ m.role }}: " + body + end + "{% endfor %}" + prompt


def chatting(source=None, **settings):
    backend = Tokenizer.train(["a"], 257).backend
    backend.add_special_tokens(["<|open|>", "<|shut|>", "<|last|>"])
    return Tokenizer(backend, {"chat_template": source or template(), "eos_token": "<|shut|>", **settings})


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments):
    return [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]


def shown(row, source=None, tokenizer=None, **options):
    """The sample's text, with braces around what carries loss."""
    tokenizer = tokenizer or chatting(source)
    ids, _, _, mask = JsonlDataset([row], tokenizer=tokenizer, **options)[0]
    runs = itertools.groupby(zip(ids, [0, *mask], strict=False), lambda pair: pair[1])
    texts = ((tokenizer.decode([token for token, _ in run], True), loss) for loss, run in runs)
    return "".join(f"⟦{text}⟧" if loss else text for text, loss in texts)


def learned(*arguments, **options):
    return [part.partition("⟧")[0] for part in shown(*arguments, **options).split("⟦")[1:]]


ASK, ANSWER = turn("user", "Tide?"), turn("assistant", "High.")
CHAT = [
    turn("system", "Be brief."),
    ASK,
    turn("assistant", "", tool_calls=call({"port": "Oban"}), reasoning_content="Look."),
    turn("tool", "2.4"),
    ANSWER,
    turn("user", "High."),
    turn("assistant", "Yes.", reasoning_content="Agree."),
]
CALL = '<call>tide{"port": "Oban"}</call>'
LAST_THINKS = "{% if loop.last and m.role == 'assistant' %}<calm>{{ m.reasoning_content }}</calm>{% endif %}"
KINDS = {
    "plain": (template(), [f"{CALL}<|shut|>", "High.<|shut|>", "Yes.<|shut|>"]),
    "only the last turn keeps its reasoning": (
        template(LAST_THINKS + "{{ m.content }}" + CALLS),
        [f"{CALL}<|shut|>", "High.<|shut|>", "<calm>Agree.</calm>Yes.<|shut|>"],
    ),
    "the prompt opens the reasoning": (
        template(LAST_THINKS + "{{ m.content }}" + CALLS, prompt=PROMPT.replace(": ", ": <calm>")),
        [f"{CALL}<|shut|>", "High.<|shut|>", "Agree.</calm>Yes.<|shut|>"],
    ),
    "the last turn has another end": (
        template(end="{{ '<|last|>' if loop.last and not add_generation_prompt else '<|shut|>' }}"),
        [f"{CALL}<|shut|>", "High.<|shut|>", "Yes.<|last|>"],
    ),
    "the next header ends a turn": (template(end=""), [f"{CALL}<|open|>", "High.<|open|>", "Yes."]),
    "no generation prompt, and the system's text moves to the last question": (
        "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}{% for m in messages[1:] %}"
        "{% if m.role == 'assistant' %}{% if m.content %} {{ m.content }}{% endif %}" + CALLS + "<|shut|>{% else %}"
        "[IN]{{ messages[0].content if m is sameas last }}{{ m.content }}[/IN]{% endif %}{% endfor %}",
        [f"{CALL}<|shut|>", " High.<|shut|>", " Yes.<|shut|>"],
    ),
    "no generation prompt, and a tool's result must follow a call": (
        template(
            "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}{{ m.content }}"
            + CALLS,
            prompt="",
        ),
        [f"{CALL}<|shut|>", "High.<|shut|>", "Yes.<|shut|>"],
    ),
    "generation tags": (
        template(
            "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}" + CALLS + "{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}"
        ),
        [CALL, "High.", "Yes."],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_all_that_the_assistant_wrote_carries_loss_unless_its_weight_is_0(kind):
    source, expected = KINDS[kind]
    assert learned({"messages": CHAT}, source) == expected
    for number, at in enumerate((2, 4, 6)):
        messages = [one | {"weight": int(place != at)} for place, one in enumerate(CHAT)]
        assert learned({"messages": messages}, source) == expected[:number] + expected[number + 1 :]


@pytest.mark.parametrize(
    ("source", "row", "warning"),
    [
        (template(), {"messages": CHAT}, "leaves out the reasoning"),
        (
            template("{{ m.content.split('</calm>')[-1] }}"),
            {"messages": [ASK, turn("assistant", "a</calm>b")]},
            "shortens",
        ),
        (template().removeprefix(TOOLS), {"messages": [ASK, ANSWER], "tools": [{"name": "a"}]}, "leaves out the tools"),
        (template("{{ m.content if m.role != 'system' }}"), {"messages": [*CHAT[:2], ANSWER]}, "with the role system"),
        (template(), {"messages": [ASK, ANSWER], "chat_template_kwargs": {"think": 1}}, 'no variable "think"'),
        (template(end=""), {"messages": [ASK, ANSWER]}, "does not teach where to stop"),
        (template(end="{% generation %}<|shut|>{% endgeneration %}"), {"messages": [ASK, ANSWER]}, "text without loss"),
    ],
)
def test_what_a_template_drops_or_changes_is_said_with_the_row(source, row, warning, notices):
    JsonlDataset([{"text": "a"}, row, row], tokenizer=chatting(source))
    (notice,) = notices
    assert warning in notice and notice.startswith("In 2 of 3 rows") and notice.endswith("The first is row 2.")


@pytest.mark.parametrize(
    ("source", "row", "message"),
    [
        (template("{{ m.content }}"), {"messages": CHAT}, "leaves out a tool call of message 3"),
        (template(""), {"messages": [ASK, ANSWER]}, "leaves out the content of message 2"),
        (template().replace("in messages", "in messages | reverse"), {"messages": [ASK, ANSWER] * 2}, "unclear"),
        (None, {"messages": [ASK, ANSWER | {"weight": 0.5}]}, "has the weight 0.5"),
        (None, {"messages": [turn("user", [{"type": "image"}])]}, "only parts of the type text"),
        (None, {"messages": [ASK, ANSWER], "tools": "tide"}, '"tools" must be a list of objects'),
        (None, {"messages": [ASK], "chat_template_kwargs": {"messages": []}}, 'cannot set "messages"'),
    ],
)
def test_a_chat_that_would_teach_something_else_is_refused(source, row, message):
    with pytest.raises(DataError, match=f"^row 1: .*{message}"):
        shown(row, source)


def test_tools_go_to_their_own_template_also_as_json_text(tmp_path):
    named = [
        {"name": "default", "template": template().removeprefix(TOOLS)},
        {"name": "tool_use", "template": template()},
    ]
    for name, content in chatting().files().items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "chat_template.jinja").write_text(named[0]["template"])
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named[1]["template"])
    for tools in ([{"name": "tide"}], '[{"name": "tide"}]', ['{"name": "tide"}']):
        for tokenizer in (chatting(named), Tokenizer.load(tmp_path)):
            assert shown({"messages": [ASK, ANSWER], "tools": tools}, tokenizer=tokenizer).startswith("[tide]<|open|>")


def test_nulls_parts_and_arguments_are_given_as_the_template_reads_them():
    asks = template("{{ 'calls' if 'tool_calls' in m else m.content }}")
    assert learned({"messages": [ASK, ANSWER | {"tool_calls": None}]}, asks) == ["High.<|shut|>"]
    parts = {"messages": [ASK, turn("assistant", [{"type": "text", "text": one} for one in "ab"])]}
    reads_parts = "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | join('+', 'text') }}{% endif %}"
    assert learned(parts, template(reads_parts)) == ["a+b<|shut|>"]
    assert learned(parts) == learned(parts, template("{{ '' + m.content }}")) == ["a\nb<|shut|>"]
    joins = template("{{ '' + m.content }}" + CALLS.replace(" | tojson", " + ''"))
    for arguments, source in itertools.product(({"port": "Oban"}, '{"port": "Oban"}'), (None, joins)):
        row = {"messages": [ASK, turn("assistant", None, tool_calls=call(arguments))]}
        assert learned(row, source) == [f"{CALL}<|shut|>"]


def test_template_variables_come_from_the_dataset_and_the_row():
    tokenizer = chatting("{{ enable_thinking }}" + template())
    options = {"tokenizer": tokenizer, "chat_template_kwargs": {"enable_thinking": False}}
    own = {"chat_template_kwargs": {"enable_thinking": True}}
    assert shown({"messages": [ASK, ANSWER]}, **options).startswith("False<")
    assert shown({"messages": [ASK, ANSWER], **own}, **options).startswith("True<")
    rows = [{"messages": [ASK]}, {"messages": [ASK], **own}]
    prompts = [*PromptDataset(rows, **options), *(row.student.prompt for row in DistillDataset(rows, **options))]
    assert [tokenizer.decode(prompt.token_ids)[:4] for prompt in prompts] == ["Fals", "True"] * 2


SHAREGPT = [{"from": "human", "value": "Tide?\nOban"}, {"from": "gpt", "value": "High."}]
SYSTEM, QUESTION = CHAT[0], turn("user", "Tide?\nOban")


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT, "system": "Be brief."},
        {"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]},
        {"instruction": "Tide?", "input": "Oban", "output": "High.", "system": "Be brief.", "history": []},
        {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
        {"prompt": [SYSTEM, QUESTION], "response": "High."},
    ],
)
def test_the_forms_of_other_trainers_are_chats(row):
    tokenizer, expected = chatting(), shown({"messages": [SYSTEM, QUESTION, ANSWER]})
    assert shown(row) == expected and expected.endswith("⟦High.<|shut|>⟧\n")
    side = DistillDataset([row], tokenizer=tokenizer)[0].student
    assert tokenizer.decode(side.token_ids[side.response], True) == "High.<|shut|>"
    assert tokenizer.decode(side.prompt.token_ids, True) == expected.partition("⟦")[0]
    if "conversations" not in row:
        assert PromptDataset([row], tokenizer=tokenizer)[0].token_ids == side.prompt.token_ids


def test_further_forms_and_those_that_keep_their_meaning():
    calling = [SHAREGPT[0], {"from": "function_call", "value": json.dumps(call({"port": "Oban"})[0]["function"])}]
    row = {"conversations": [*calling, {"from": "observation", "value": "2.4"}, SHAREGPT[1]]}
    assert learned(row) == [f"{CALL}<|shut|>", "High.<|shut|>"]
    assert learned({"prompt": [ASK, ANSWER, ASK], "completion": [turn("assistant", "Low.")]}) == ["Low.<|shut|>"]
    assert shown({"prompt": "a", "completion": "b"}) == "a⟦b<|shut|>⟧"
    assert shown({"prompt": "Tide?", "completion": "High."}, chat=True) == shown({"messages": [ASK, ANSWER]})
    base = Tokenizer(chatting().backend)
    assert shown({"instruction": "a", "input": "", "output": "b"}, tokenizer=base) == "a\n⟦b<|endoftext|>⟧"
    for other in (
        {"prompt": "a", "completion": "b"},
        {"instruction": "a", "output": "b"},
        {"Prompt": "a", "Response": "b"},
    ):
        assert shown({"text": "xy", **other}) == "x⟦y<|shut|>⟧"


def test_a_system_column_is_the_first_turn_or_is_said_to_be_unread(notices):
    row, tokenizer = {"system": "Be brief.", "prompt": "Tide?", "response": "High."}, chatting()
    assert shown(row, chat=True) == shown({"messages": [SYSTEM, ASK, ANSWER]})
    (mapped,) = PromptDataset([row], True, tokenizer, columns={"system": "system"})
    assert mapped.messages == [SYSTEM, ASK] and not notices
    assert PromptDataset([row], True, tokenizer)[0].messages == [ASK] and shown(row) == "Tide?⟦High.<|shut|>⟧"
    assert ['"system" is not read' in notice for notice in notices] == [True, True]
    assert PromptDataset([row | {"tools": "a field of the reward's"}], tokenizer=tokenizer)[0].messages is None


def test_history_and_tools_beside_a_prompt_are_said_to_be_unread(notices):
    row = {"history": [["Tide?", "High."]], "prompt": "Tide?", "response": "High."}
    renamed = shown(row, columns={"instruction": "prompt", "output": "response"})
    assert renamed == shown({"messages": [ASK, ANSWER] * 2}) and not notices
    assert shown(row | {"tools": [{"name": "tide"}]}) == "Tide?⟦High.<|shut|>⟧"
    assert len(notices) == 2 and '"history" is not read' in notices[0] and '"tools" is not read' in notices[1]


def test_the_same_chats_give_the_same_samples_in_every_format(tmp_path, write_rows):
    other = turn("assistant", "", tool_calls=call({"day": 7}))
    rows = [{"messages": CHAT, "tools": [{"name": "tide"}]}, {"messages": [ASK, other], "tools": None}]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8-sig") as file:
        cells = [[json.dumps(value) if value else "" for value in row.values()] for row in rows]
        csv.writer(file, delimiter=";").writerows([["Messages", "Tools"], *cells])
    expected = list(JsonlDataset(write_rows(rows), tokenizer=chatting()))
    for name in ("rows.parquet", "rows.csv"):
        np.testing.assert_equal(list(JsonlDataset(tmp_path / name, tokenizer=chatting())), expected)


@pytest.mark.parametrize("step", ["Metaspace", "Prepend"])
def test_nothing_stands_between_a_prompt_and_its_response_and_there_is_one_bos(step):
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", "▁", "北", "京", "是", "是北"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("是", "北")]))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    if step == "Metaspace":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        backend.normalizer = tokenizers.normalizers.Prepend("▁")
    rows = [{"prompt": "是", "response": one} for one in ("京", "北京")] + [
        {"text": "<s>"},
        {"prompt": "<s>", "response": ""},
    ]
    tokenizer = Tokenizer(backend)
    samples = [sample[0].tolist() for sample in JsonlDataset(rows, tokenizer=tokenizer)]
    assert samples == [[0, 2, 5, 4, 1], [0, 2, 5, 3, 4, 1], [0, 1], [0, 1]]
    assert tokenizer.encode("<s>") == [0]
