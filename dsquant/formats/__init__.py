"""What the stored bytes mean."""
