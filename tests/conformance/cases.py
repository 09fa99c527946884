"""Loads the cases read from YuniKorn and Flink, which lie outside the repository, and lists departures."""

import json

import pytest

from tests.support import ROOT, require

SHARED = ROOT.parent / "shared"

DEPARTURES: dict[str, str] = {}
"""The name of each case that Slotyard knowingly departs from, and why. A case that passes must leave."""


def yunikorn_cases(file_name):
    """Runs a test once for each case in the file, which it takes as its `case` argument."""
    return _each(SHARED / "cases" / "yunikorn" / file_name, lambda found: [(c["name"], c) for c in found])


def flink_cases(*kinds):
    """Runs a test once for each case of these kinds."""

    def chosen(found):
        return [(case["id"], case) for case in found["cases"] if case["kind"] in kinds]

    return _each(SHARED / "cases" / "flink.json", chosen)


def absent(path):
    """Replaces a test by one that skips, or fails in CI, for want of the path."""

    def needs_cases():
        require(False, str(path))

    return lambda test: needs_cases


def as_yaml(config):
    """A case's `config` as the text of a queues.yaml."""
    return json.dumps(config, indent=2, ensure_ascii=False)


def _each(path, named):
    if not path.exists():
        return absent(path)
    found = named(json.loads(path.read_text(encoding="utf-8")))
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=name, marks=_marks(name, case)) for name, case in found]
    )


def _marks(name, case):
    if case.get("quirk"):
        return [pytest.mark.skip(reason="a quirk of YuniKorn's")]
    if name in DEPARTURES:
        return [pytest.mark.xfail(reason=DEPARTURES[name], strict=True)]
    return []
