"""The back end for a cluster with no Kubernetes: pods come from `slotyard apply`, and run on TaskManagers."""
