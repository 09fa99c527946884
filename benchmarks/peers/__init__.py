"""Programs that run in a peer's own virtual environment, and what each environment holds."""
