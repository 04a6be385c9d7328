"""Scans, published data sets, and the cases made from them."""
