"""The command line, batches and the demo."""
