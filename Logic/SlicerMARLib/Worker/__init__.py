"""The process that does the computing, and what it needs installed."""
