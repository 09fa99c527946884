import random
import re

import pytest

from jobmanager.core import names
from jobmanager.core.config import Filter, Rule
from jobmanager.core.patterns import Unsupported, compiled, search
from jobmanager.core.placement import Applicant, Rejection, place

PIECES = [
    *"aabB-.^$()()|*+?{}]",
    *("[ab]", "[^a]", "[]a]", r"[\]b]", "[[:upper:]]", r"\b", r"\w", r"\x61", r"\141", r"\.", r"\Z"),
    *("{2}", "{1,2}", "{,1}", "{2,}", "{0}", "(?:", "(?i:", "(?-i:", "(?i)", "(?P<n>", "(a|b)", "(a*)"),
]


def test_it_agrees_with_re():
    draw, compared = random.Random(0), 0
    for _ in range(6000):
        pattern = "".join(draw.choices(PIECES, k=draw.randint(1, 7)))
        try:
            compiled(pattern)
        except (re.error, Unsupported):
            continue
        compared += 1
        for name in ("".join(draw.choices("aaabbAB-]", k=size)) for size in range(6)):
            assert search(pattern, name) == bool(names.pattern(pattern).search(name)), (pattern, name)
    assert compared > 1000


@pytest.mark.parametrize("pattern", ["^([a-z]+-?)+$", "^(a|a)*$", "a*" * 30 + "$^", "^(a?){90}a{90}$"])
def test_a_filter_that_would_backtrack_for_ever_gives_its_answer(pattern):
    rule = Rule("user", filter=Filter(users=(pattern,)))

    outcome = place(Applicant("a" * 100 + "1"), [rule], {})

    assert isinstance(outcome, Rejection) and "filter leaves out" in outcome.reason


@pytest.mark.parametrize(
    "pattern",
    [
        r"(a)\1",
        "(?P<n>a)(?P=n)",
        "(?=a)",
        "(?<!a)",
        "(?>a)",
        "a*+",
        "(?x)a b",
        "(a{99}){99}",
        "(){999999999}",
    ],
)
def test_what_cannot_be_matched_in_linear_time_is_refused(pattern):
    with pytest.raises(Unsupported):
        compiled(pattern)
