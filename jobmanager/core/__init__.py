"""Who may hold what, and where: turns asks into allocations. Pure. Its one door is the RMProxy."""
