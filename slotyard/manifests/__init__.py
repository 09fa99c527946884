"""Kubernetes manifests: what they ask of the core, and what their containers run."""
