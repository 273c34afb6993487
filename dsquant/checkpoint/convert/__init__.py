"""What converting a checkpoint takes under any engine. docs/training/convert.md is the manual."""
