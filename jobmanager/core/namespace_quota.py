"""The quota that a shim's application tags give to a dynamic queue. Malformed values are ignored."""

import json
from collections.abc import Mapping

from jobmanager.core.config import Amounts, Quota
from jobmanager.core.gpu_quotas import in_thousandths
from slotyard.digits import number_in


def quota_from_tags(quota: Quota, tags: Mapping[str, str], own: bool) -> Quota:
    units = in_thousandths if own else dict
    most = tags.get("namespace.resourcemaxapps", "")
    return Quota(
        units(_amounts(tags.get("namespace.resourceguaranteed"))) or quota.guaranteed,
        units(_amounts(tags.get("namespace.resourcequota"))) or quota.max,
        number_in(most) or quota.max_applications,
    )


def _amounts(text: str | None) -> Amounts:
    if not text:
        return {}
    try:
        amounts = {name: each.get("value", 0) for name, each in json.loads(text)["resources"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}
    valid = all(name and type(amount) is int and 0 <= amount < 2**63 for name, amount in amounts.items())
    return amounts if valid and any(amounts.values()) else {}
