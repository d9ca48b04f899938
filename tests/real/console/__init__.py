"""A package, so that its browser and its engines end with its last test."""
