"""The data plane on a node: keeps blocking partitions, and carries channels between runners and nodes."""
