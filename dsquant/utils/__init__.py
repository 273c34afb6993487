"""Plumbing that every layer uses: files, ranks, memory and the log."""
