"""Varied requests, sent to an engine and to a gateway in front of it."""
