"""A job as a graph of attempts, and the tables that its states follow. Pure."""
