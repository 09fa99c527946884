"""The keeper: the process that starts a slot's commands or its runner, and ends all that they leave."""
