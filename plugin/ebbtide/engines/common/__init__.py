"""What the adapters for all engines share."""
