"""The networks that the two papers compare themselves with."""
