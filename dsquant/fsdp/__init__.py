"""What FSDP1, FSDP2 and DTensor ask of optimizer state."""
