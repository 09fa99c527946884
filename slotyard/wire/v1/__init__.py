"""Code generated from protos/slotyard/v1 by `make protos`."""
