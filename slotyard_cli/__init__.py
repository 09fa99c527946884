"""The `slotyard` command. Internal: its verbs and flags are the public API."""
