"""CT metal artifact reduction from images alone. Research software, not a medical device."""

from ctmar.api import METHODS, correct, find_metal
from ctmar.errors import MarError
from ctmar.result import Result, blend
from ctmar.volume.orientation import axial_axis

__version__ = "0.1.0"
__all__ = ["METHODS", "MarError", "Result", "axial_axis", "blend", "correct", "find_metal"]
