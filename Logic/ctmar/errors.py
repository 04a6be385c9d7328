"""The errors that users are meant to read.

A message names no option, button or argument. An interface that has one for the remedy knows the error by its type.
"""


class MarError(ValueError):
    """The input or a setting cannot be used. The message is one line: the cause, then what to do."""


class UnknownScaleError(MarError):
    """The values are not HU, and their scale cannot be found. `calibrate` gives it."""


class ClippedError(MarError):
    """The values end too low to tell metal from bone. A mask or a threshold says where the metal is."""


class SeriesChoiceError(MarError):
    """The input does not hold exactly one series of those asked for. `series` chooses."""


class GapError(MarError):
    """The slices lie in separate blocks, which DICOM can hold and a volume file cannot."""


class OutputExistsError(MarError):
    """An output is already there. `overwrite` replaces it."""
