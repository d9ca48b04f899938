"""Starts and observes the engines and the gateway."""
