"""CT metal artifact reduction from images alone. Research software, not a medical device."""

from ctmar.api import METHODS, correct
from ctmar.errors import MarError
from ctmar.result import Result, blend

__version__ = "0.1.0"
__all__ = ["METHODS", "MarError", "Result", "blend", "correct"]
