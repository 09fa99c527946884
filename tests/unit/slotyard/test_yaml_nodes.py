import pytest

from slotyard.yaml_nodes import Items, Pairs, YamlError, parse


def plain(node):
    if isinstance(node, Pairs):
        return {key.text: plain(value) for key, value in node.pairs}
    return list(map(plain, node.items)) if isinstance(node, Items) else node.text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: b\t\n", "b"),
        ("a: b\t", "b"),
        ("a: 'b'\t# c\r\n", "b"),
        ("a:\tb", "b"),
        ("a\t: b", "b"),
        ("\t# c\na:\n\t\n  -\tb\n \t# c\n", ["b"]),
        ("a: [b,\n\tc\t]", ["b", "c"]),
        ("a: !!str\t&x\tb", "b"),
        ("a: b\tc", "b\tc"),
        ('a: "b\tc\\\td"', "b\tc\td"),
        ("a: |\t# c\n  \t# b\n  c\td\t\n", "\t# b\nc\td\t\n"),
        ("a: [&x b, *x, &x c, *x]", ["b", "b", "c", "c"]),
    ],
)
def test_tabs_separate_and_anchors_are_reused(text, value):
    assert list(map(plain, parse(text))) == [{"a": value}]


@pytest.mark.parametrize("text", ["a:\n\tb: c", "a:\n  \t- b", "a: b\n\tc: d"])
def test_tabs_do_not_indent(text):
    with pytest.raises(YamlError, match="spaces, not tabs") as raised:
        parse(text)
    assert raised.value.line == 2
