"""Seeded workloads that owe nothing to the public traces on which the policies are measured."""
