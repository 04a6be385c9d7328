"""The MARMamba module of 3D Slicer."""

import sys
from pathlib import Path
from typing import Any

try:
    from slicer.ScriptedLoadableModule import ScriptedLoadableModule
except ImportError:  # slicer-core has the nodes that the logic needs, but no modules.
    ScriptedLoadableModule = object

# Installed, the shared packages lie beside this file. In a checkout they are in Logic.
_checkoutLogic = Path(__file__).resolve().parents[1] / "Logic"
if (_checkoutLogic / "SlicerMARLib").is_dir() and str(_checkoutLogic) not in sys.path:
    sys.path.append(str(_checkoutLogic))

from SlicerMARLib import MARMambaLogic  # noqa: E402

__all__ = ["MARMambaLogic", "MARMambaModule"]


class MARMambaModule(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        parent.title = "MARMamba"
        parent.categories = ["Filtering"]
        parent.helpText = (
            "Reduces metal artifacts in a CT volume with a multi-scale Mamba network. "
            "Research software, not a medical device."
        )
