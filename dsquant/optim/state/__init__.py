"""What an optimizer keeps for each parameter, in memory and in state dicts."""
