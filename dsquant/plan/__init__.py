"""What each set-up would take in memory and on disk, and which of them fit a machine."""
