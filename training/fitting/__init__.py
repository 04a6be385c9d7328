"""From a recipe and cases to weights."""
