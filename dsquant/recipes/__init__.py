"""The programs that the commands and launch/ start."""
