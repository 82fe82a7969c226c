"""Times our kernels and whole models beside their peers."""
