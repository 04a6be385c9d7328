"""Finding implants."""
