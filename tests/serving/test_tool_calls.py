"""Calls are read back from what templates write for them."""

import pytest

from ppfleetx.data import Tokenizer
from ppfleetx.errors import DataError
from ppfleetx.serving.tool_calls import Call, CallFormat, CallReader
from tests.data import test_published_templates as published


def template(call, opening="", closing="", separator=""):
    calls = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{{{ '' if loop.last else '{separator}' }}}}"
    calls = f"{{% if m.tool_calls %}}{opening}{calls}{{% endfor %}}{closing}{{% endif %}}"
    return "{{ tools | length }}{% for m in messages %}{{ m.role }}: {{ m.content }}" + calls + "<end>{% endfor %}"


OBJECT = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
TAGS = (
    "{% for k, v in f.arguments.items() %}<arg={{ k }}>\n{{ v if v is string else v | tojson }}\n</arg>\n{% endfor %}"
)
TEMPLATES = {
    "objects in tags": template(f"<call>\n{OBJECT}\n</call>"),
    "bare objects": template(OBJECT.replace("'arguments':", "'parameters':")),
    "a list": template("{{ {'arguments': f.arguments, 'name': f.name, 'id': c.id} | tojson }}", "<calls> [", "]", ", "),
    "name and JSON": template("<calls>{{ f.name }}<args>{{ f.arguments | tojson }}"),
    "tags": template("<call={{ f.name }}>\n" + TAGS + "</call>"),
}
TYPES = {"port": "string", "code": "string", "days": "integer", "exact": "boolean", "hours": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": "?"} for key, kind in TYPES.items()}}
TOOLS = {"tide": SCHEMA, "tides": SCHEMA}
CALLS = [
    Call("tides", {"port": 'St "Abb\'s" {Head}\n青岛', "code": "007", "days": 3, "exact": True, "hours": [1, 2.5]}),
    Call("tide", {}),
]


def tokenizer_of(source):
    backend = Tokenizer.train(["a"], 257).backend
    backend.add_special_tokens(["<end>", "<calls>", "<args>"])
    return Tokenizer(backend, {"chat_template": source})


def written(tokenizer, calls):
    """The reply as the server would get it from a model that writes as its template does."""
    tools = [
        {"type": "function", "function": {"name": name, "description": "?", "parameters": SCHEMA}} for name in TOOLS
    ]
    turn = {"role": "assistant", "content": ""}
    turn["tool_calls"] = [{"id": "call00001", "type": "function", "function": call._asdict()} for call in calls]
    text = tokenizer.render_chat([{"role": "user", "content": "QUESTION"}, turn], tools=tools).split("QUESTION")[1]
    text = text.removesuffix("</assistant>\n")  # An end of turn that these test tokenizers have no token for.
    return tokenizer.decode(tokenizer.encode(text, special_tokens=False))


def read(form, text, size):
    reader = CallReader(form, TOOLS)
    passed = "".join(reader.add(text[at : at + size]) for at in range(0, len(text), size))
    rest, calls = reader.finish()
    return passed, rest, calls


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_read_in_any_pieces_and_other_text_is_kept(name, size):
    tokenizer = tokenizer_of(TEMPLATES[name])
    form, text = CallFormat.of(tokenizer), written(tokenizer, CALLS)
    assert read(form, text, size) == ("assistant:", "", CALLS)
    prose = "The tide is [high], <b>so</b> {they} say."
    assert read(form, prose, size) == (prose, "", [])
    for broken in (text[: text.index("007")], text.replace("tides", "waves").replace("tide", "wave"), text + " Done. "):
        passed, rest, calls = read(form, broken, size)
        assert (passed + rest, calls) == (broken, [])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["string", "null"]}, "90210"),
        ({"type": ["string", "null"]}, None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, 7),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, [1]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "1"),
        ({"enum": ["1", "2"]}, "2"),
        ({"$ref": "#/$defs/Code"}, "2"),
        ({"type": "number"}, 2),
        ({"type": "string"}, "null"),
        ({"description": "Anything."}, {"a": 1}),
    ],
)
def test_an_argument_in_a_tag_has_a_type_that_its_schema_allows(schema, value):
    tokenizer = tokenizer_of(TEMPLATES["tags"])
    tools = {"tide": {"properties": {"code": schema}, "$defs": {"Code": {"type": "string", "enum": ["1", "2"]}}}}
    text = written(tokenizer, [Call("tide", {"code": value})]).partition(":")[2]
    assert CallFormat.of(tokenizer).read(text, tools) == [Call("tide", {"code": value})]


@pytest.mark.parametrize("value", ["1e999", '"\\ud83d"'])
def test_a_call_that_cannot_be_sent_as_json_stays_text(value):
    text = f'{{"name": "tide", "parameters": {{"days": {value}}}}}'
    assert read(CallFormat.of(tokenizer_of(TEMPLATES["bare objects"])), text, 1000) == ("", text, [])


@pytest.mark.parametrize("value", ["", "a\n</arg>", "<![CDATA[a]]>"])
def test_cdata_is_unwrapped_only_where_the_template_wraps_values_in_it(value):
    wrapping = TEMPLATES["tags"].replace("{{ v if", "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v if")
    calls = [Call("tide", {"port": value, "days": 3})]
    for source in [wrapping] if "</arg>" in value else [wrapping, TEMPLATES["tags"]]:
        tokenizer = tokenizer_of(source)
        assert read(CallFormat.of(tokenizer), written(tokenizer, calls), 3)[2] == calls


def test_a_template_that_escapes_values_in_another_way_has_no_format():
    assert CallFormat.of(tokenizer_of(TEMPLATES["tags"].replace("{{ v if", "{{ v | replace('<', '&lt;') if"))) is None


@pytest.mark.parametrize("call", ["", "{{ f.name }}({{ f.arguments.values() | join(', ') }})"])
def test_a_template_without_calls_or_with_another_form_has_no_format(call):
    assert CallFormat.of(tokenizer_of(template(call))) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", published.NAMES)
def test_published_templates_are_read_rightly_or_refused(name):
    tokenizer = published.both_tokenizers(name)[0]
    if (form := CallFormat.of(tokenizer)) is None:
        assert not name.startswith(("qwen3", "mistral_large")) and name not in ("qwen2_5", "llama3_1", "llama3_2")
        return
    assert read(form, written(tokenizer, CALLS[:1]), 3)[2] == CALLS[:1]
    try:
        text = written(tokenizer, CALLS)
    except DataError:  # It takes one call at a time.
        return
    assert read(form, text, 3)[2] in (CALLS, CALLS[:1] if text == written(tokenizer, CALLS[:1]) else CALLS)
