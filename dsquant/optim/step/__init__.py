"""Updating the parameters."""
