"""Compares a queue's name, as a user writes it, with the full path that the cluster reports."""


def full_path(name: str) -> str:
    name = name.lower()
    return name if name.partition(".")[0] == "root" else f"root.{name}"


def is_within(path: str, name: str) -> bool:
    return f"{path}.".startswith(f"{full_path(name)}.")


def placed_elsewhere(asked: str, placed: str) -> str:
    """A remark for whoever asked for one queue and got another, or else nothing."""
    if not asked or not placed or full_path(asked) == placed:
        return ""
    return f"asked for {asked}, placed in {placed} by the placement rules"
