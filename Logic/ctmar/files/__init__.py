"""Scans on disk: `scan` is what a reader returns, `images` reads and writes, `outputs` guards, `job` joins them."""
