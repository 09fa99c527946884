"""Chooses the default policies' constants, on workloads other than those that the policies are measured on."""
