"""Everything that knows FSDP."""
