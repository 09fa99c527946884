"""Chooses the default policies' constants, on other workloads than the policies are measured on."""
