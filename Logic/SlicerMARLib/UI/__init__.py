"""The panel. Only this folder imports Qt."""
