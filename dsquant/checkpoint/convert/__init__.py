"""What converting a checkpoint takes under any engine. docs/convert.md is the manual."""
