"""Works out a container's environment, and replaces $(NAME) in its values and its command."""

import re
from collections.abc import Mapping
from typing import Final

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.manifests.model import Container

POD_FIELDS: Final = ("metadata.name", "metadata.namespace", "spec.nodeName")
EXPANDED_CHARACTERS: Final = limits.DESCRIPTOR_BYTES // 8
_REFERENCE: Final = re.compile(r"\$\$|\$\(([^()]*)\)")


def expand(container: Container, pod_fields: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command and the environment. As in Kubernetes, $$ is a dollar and an unknown $(NAME) stays."""
    env: dict[str, str] = {}
    left = EXPANDED_CHARACTERS

    def counted(text: str) -> str:
        nonlocal left
        left -= len(text)
        if left < 0:
            raise InvalidRequest(
                f"the command and environment of container {container.name} pass the limit of "
                f"{EXPANDED_CHARACTERS:,} characters"
            )
        return text

    def replacement(match: re.Match[str]) -> str:
        return "$" if match[1] is None else counted(env[match[1]]) if match[1] in env else match[0]

    for variable in container.env:
        text = _REFERENCE.sub(replacement, counted(variable.value))
        env[counted(variable.name)] = pod_fields[variable.field] if variable.field else text
    return [_REFERENCE.sub(replacement, counted(argument)) for argument in container.argv], env
