"""Slicer's translation functions. Without the desktop application, text stays as it is."""

try:
    from slicer.i18n import tr, translate
except ImportError:

    def tr(text: str) -> str:
        return text

    def translate(context: str, text: str) -> str:
        return text


__all__ = ["tr", "translate"]
