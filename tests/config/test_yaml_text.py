import contextlib
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfleetx.config.yaml_io import format_yaml, key_paths, parse_yaml
from ppfleetx.errors import ConfigError


def read(text):
    return parse_yaml(text, "f.yaml").value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-4", 0.0001), ("5E-05", 0.00005), ("1.0e3", 1000.0), (".5", 0.5), ("3.", 3.0), ("-1_0.5", -10.5)],
        *[("10_000", 10000), ("010", 10), ("+3", 3), ("0x1F", 31)],
        *[("yes", True), ("True", True), ("ON", True), ("no", False), ("FALSE", False)],
        *[("", None), ("~", None), ("None", None), ("null", None)],
        *[('"123"', "123"), ("'no'", "no"), ("!!str 5", "5"), ("!!float 5", 5.0), ("|\n  12\n", "12\n")],
        *[("1:30", "1:30"), ("2024-01-02", "2024-01-02"), ("1.0/255.0", "1.0/255.0"), ("1,000", "1,000")],
        *[("_1", "_1"), ("１２", "１２"), ("nan", "nan"), ("(1, 5)", [1, 5]), ("(a, b)", "(a, b)")],
    ],
)
def test_values_are_read_as_meant(text, value):
    found = read(f"key: {text}")["key"]
    assert (found, type(found)) == (value, type(value))


def test_numbers_in_lists_are_numbers_and_words_as_keys_are_words():
    assert read("on: [1e-4, {no: 1, 3: x}]") == {"on": [0.0001, {"no": 1, 3: "x"}]}


def test_aliases_are_copies_and_written_keys_beat_merged_ones():
    value = read("a: &a {x: [1], y: 2}\nb: *a\nc: {y: 3, <<: [*a, {x: 0, z: 4}]}")
    value["a"]["x"].append(9)
    assert value["b"] == {"x": [1], "y": 2}
    assert value["c"] == {"x": [1], "y": 3, "z": 4}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
DEEP_BY_ALIAS = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  b: 1\n  c: 2\n  b: 3", r"line 4: b is set twice \(first on line 2\)"),
        ("a:\n\tb: 1", "line 2: .*tab"),
        ("a:\n  b:\t1", "line 2: .*tab"),
        ("a:\n  b: 1\n   c: 2", "line 3: .*indentation"),
        ("a: 1\nb:2\nc: 3", "line 2: .*colon and a space"),
        ("a: 1\nb: [1, 2\nc: 3\n", "line 2: a bracket is not closed"),
        ("a: 1\nb: 'x\nc: 3\n", "line 2: a quote is not closed"),
        ('a: "C:\\data"', "line 1: .*single quotes"),
        ('a: 1\nb: "\\U99999999"', "line 2: .*single quotes"),
        ("a:\n\xa0\xa0b: 1", "line 2: .*plain spaces"),
        ("a: 1\nb:\xa02\nc: 3", "line 2: .*no-break space"),
        ("a:\n  b\uff1a2\n  c: 3", "line 2: .*fullwidth colon"),
        ("```yaml\na: 1\n```", "line 1: .*Markdown"),
        ("a: 1\nb: \x07", "line 2: the control character"),
        ("a: 1\n---\nb: 2", "line 2: .*second document"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: the tag python/object"),
        ("a: *nowhere", "line 1: .*no finished anchor"),
        ("a: &a [*a]", "line 1: .*no finished anchor"),
        ("a: {<<: 1}", "line 1: .*merges a mapping"),
        ("[a]: 1", "line 1: a key must be a word"),
        pytest.param(LAUGHS, "line 6: .*100,000 values", id="expansion"),
        pytest.param("a: " + "[" * 200, "line 1: .*32 deep", id="depth"),
        pytest.param(DEEP_BY_ALIAS, "line 33: .*32 deep", id="depth by alias"),
    ],
)
def test_bad_text_is_refused_with_its_line(text, message):
    with pytest.raises(ConfigError, match=f"^f.yaml, {message}"):
        read(text)


TRICKY_TEXT = st.sampled_from(["1e-4", "None", "no", "010", "1_0", "", "<<", "(1, 2)", "7", "a: b", "\x85", "\u3000"])
TEXT = st.text(max_size=8) | TRICKY_TEXT
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)


def nested(text):
    return st.recursive(
        st.none() | st.booleans() | NUMBERS | text,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
        max_leaves=8,
    )


@given(nested(TEXT))
def test_what_is_written_is_read_back_by_us_and_by_pyyaml(value):
    text = format_yaml({"key": value})
    parsed = parse_yaml(text, "f.yaml")
    assert repr(parsed.value) == repr({"key": value}) == repr(yaml.safe_load(text))
    assert set(parsed.lines) | {()} == set(key_paths(parsed.value))


@settings(max_examples=50)
@given(nested(st.text('ab1 :#\\"中', max_size=5)))
def test_json_is_read_as_json(value):
    assert repr(read(json.dumps({"key": value}))) == repr({"key": value})


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"a1:-[]{},#'\"|>?%\\\t\n ", ": ", "\n  ", "&a ", "*a", "<<", "!!", "---", "\\U"])))
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(ConfigError):
        parsed = parse_yaml("".join(pieces), "f.yaml")
        assert set(parsed.lines) | {()} == set(key_paths(parsed.value))


def test_an_anchor_may_be_named_again_and_the_first_merge_wins():
    parsed = parse_yaml("a: &a {x: 1}\nb: &b {x: 2, y: 2}\nc:\n  <<: *a\n  <<: *b\nd: &a 3\ne: *a", "f.yaml")
    assert (parsed.value["c"], parsed.value["e"]) == ({"x": 1, "y": 2}, 3)
    assert (parsed.lines["c", "x"], parsed.lines["c", "y"]) == (1, 2)
    assert read("a: &a {x: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: [*a, *b]}")["c"] == {"x": 1}


def test_a_key_may_be_repeated_with_the_same_value():
    assert parse_yaml("a: True\nb: 1\na: true", "x").value == {"a": True, "b": 1}
    with pytest.raises(ConfigError, match="set twice"):
        parse_yaml("a: True\na: 1", "x")
