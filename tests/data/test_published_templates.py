"""Ids and loss masks against transformers, for the published chat templates that TRL ships.

TRL also has most of them with `{% generation %}` tags added, which is the outside answer for those without.
"""

import importlib.util
import itertools
import re
from pathlib import Path

import pytest
import tokenizers

from ppfleetx.data import JsonlDataset, Tokenizer
from ppfleetx.errors import DataError

pytestmark = pytest.mark.exhaustive

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else Path("no trl")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TOKEN = r"<[|｜][^<>\s'\"]+>|<[\w]+\|>|<(?:start|end)_of_\w+>|</?(?:think|tool_call|tool_response|s)>|\[/?[A-Z_]{4,}\]"
ENDS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>"]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(port, number):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide's height", "parameters": PORT}}]
ASKED = [turn("user", "How high is it?"), turn("assistant", "", tool_calls=[call("Oban", 1)])]
RESULT = turn("tool", "2.4", tool_call_id="call00001", name="tide")
FURTHER = [turn("user", "And 明天?"), turn("assistant", "Higher, 三 metres.")]
CHATS = {
    "turns": {"messages": [turn("user", "Name a bird."), turn("assistant", "A wren."), *FURTHER]},
    "system": {"messages": [turn("system", "Be brief."), turn("user", "Hello"), turn("assistant", "Hi!"), *FURTHER]},
    "call": {"messages": ASKED, "tools": TOOLS},
    "tools": {"messages": [*ASKED, RESULT, turn("assistant", "Fairly high."), *FURTHER], "tools": TOOLS},
    "reasoning": {
        "messages": [
            turn("user", "7 x 8?"),
            turn("assistant", "Fifty-six.", reasoning_content="Seven eights."),
            turn("user", "Halve it."),
            turn("assistant", "Twenty-eight.", reasoning_content="Two into it."),
        ]
    },
    "no thinking": {"messages": FURTHER, "chat_template_kwargs": {"enable_thinking": False}},
    "nulls": {"messages": [ASKED[0] | {"tool_calls": None}, ASKED[1] | {"content": None}], "tools": TOOLS},
}


def both_tokenizers(name):
    """Of single bytes, and the marks that the template writes."""
    transformers = pytest.importorskip("transformers")
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    backend = Tokenizer.train(["a"], 257).backend
    marks = sorted({"<s>", "</s>", *re.findall(TOKEN, source)})
    backend.add_tokens([tokenizers.AddedToken(one, special=not re.match("</?t[ho]", one)) for one in marks])
    eos = next((one for one in ENDS if one in source), "</s>")
    settings = {"chat_template": source, "bos_token": "<s>", "eos_token": eos}
    return Tokenizer(backend, settings), transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def their_answer(theirs, chat, masks):
    options = {"tools": chat.get("tools"), **chat.get("chat_template_kwargs", {})}
    try:
        return theirs.apply_chat_template(chat["messages"], return_assistant_tokens_mask=masks, **options)
    except Exception:
        return None


def ours(tokenizer, chat):
    ids, _, _, mask = JsonlDataset([chat], 100_000, tokenizer=tokenizer)[0]
    return ids.tolist(), [0, *mask[:-1].astype(int).tolist()]


def learned(tokenizer, ids, mask):
    """TRL's tags also enclose the line break after a turn, which no model is asked to write."""
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run], True).strip() for has_loss, run in runs if has_loss]


# Their generation prompt holds more or less than what TRL's tags leave without loss, such as `<think>`.
OTHER_HEADER = ("nemotron", "deepseekv4", "gemma4_v10", "diffusion_gemma")


@pytest.mark.parametrize("name", NAMES or ["missing"])
def test_ids_and_masks_are_those_of_transformers(name):
    pytest.importorskip("trl")
    tokenizer, theirs = both_tokenizers(name)
    tagged = tokenizer.template({}).has_generation_tags
    twin = both_tokenizers(f"{name}_training") if f"{name}_training" in NAMES else None
    for title, chat in CHATS.items():
        if (expected := their_answer(theirs, chat, tagged)) is None:
            continue
        text = tokenizer.decode(expected["input_ids"], True)
        last = chat["messages"][-1]["content"]
        if (last and last not in text) or ("tools" in chat and "Oban" not in text):
            with pytest.raises(DataError, match="leaves out"):
                ours(tokenizer, chat)
            continue
        ids, mask = ours(tokenizer, chat)
        assert ids == expected["input_ids"], title
        replies = [one for one in chat["messages"] if one["role"] == "assistant"]
        taught = "".join(learned(tokenizer, ids, mask))
        assert all((one["content"] or "Oban") in taught for one in replies), title
        assert not any(one["content"] in taught for one in chat["messages"] if one not in replies), title
        if tagged:
            assert mask == expected["assistant_masks"], title
        elif twin and not name.startswith(OTHER_HEADER):
            marked = their_answer(twin[1], chat, True)
            if marked and twin[0].decode(marked["input_ids"], True) == text:
                assert learned(tokenizer, ids, mask) == learned(twin[0], marked["input_ids"], marked["assistant_masks"])
