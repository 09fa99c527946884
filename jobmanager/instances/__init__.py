"""Who is alive: the JobManager's picture of its TaskManagers. Pure."""
