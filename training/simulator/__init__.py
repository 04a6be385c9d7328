"""Adds implants and their artifacts to metal-free CT slices."""
