"""Simulating metal artifacts, training the networks on them and evaluating the result."""
