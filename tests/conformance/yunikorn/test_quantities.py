import pytest

from jobmanager.config.quantities import InvalidQuantity, parse_quantity
from tests.conformance.cases import yunikorn_cases


@yunikorn_cases("quantities.json")
def test_quantity(case):
    if "error" not in case:
        assert parse_quantity(case["resource"], case["text"]) == case["value"]
        return
    with pytest.raises(InvalidQuantity) as raised:
        parse_quantity(case["resource"], case["text"])
    assert ("overflow" if "passes the limit" in str(raised.value) else "invalid") == case["error"]
