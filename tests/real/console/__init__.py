"""A package, so that its browser and its demo end with its last test."""
