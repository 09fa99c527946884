"""Loads the cases read from YuniKorn, which lie outside the repository, and lists those departed from."""

import json

import pytest

from tests.support import ROOT, require

SHARED = ROOT.parent / "shared"

DEPARTURES: dict[str, str] = {}
"""The name of each case that Slotyard knowingly departs from, and why. A case that passes must leave."""


def cases(file_name):
    """Runs a test once for each case in the file, which it takes as its `case` argument."""
    path = SHARED / "cases" / "yunikorn" / file_name
    if not path.exists():
        return absent(path)
    found = json.loads(path.read_text(encoding="utf-8"))
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=case["name"], marks=_marks(case)) for case in found]
    )


def absent(path):
    """Replaces a test by one that skips, or fails in CI, for want of the path."""

    def needs_cases():
        require(False, str(path))

    return lambda test: needs_cases


def as_yaml(config):
    """A case's `config` as the text of a queues.yaml."""
    return json.dumps(config, indent=2, ensure_ascii=False)


def _marks(case):
    if case.get("quirk"):
        return [pytest.mark.skip(reason="a quirk of YuniKorn's")]
    if case["name"] in DEPARTURES:
        return [pytest.mark.xfail(reason=DEPARTURES[case["name"]], strict=True)]
    return []
