"""The MARMamba module of 3D Slicer."""

import sys
from pathlib import Path
from typing import Any

# Installed, the shared packages lie beside this file. In a checkout they are in Logic.
_checkoutLogic = Path(__file__).resolve().parents[1] / "Logic"
if (_checkoutLogic / "SlicerMARLib").is_dir() and str(_checkoutLogic) not in sys.path:
    sys.path.append(str(_checkoutLogic))

from SlicerMARLib import MARMambaLogic, ModuleParts  # noqa: E402
from SlicerMARLib.ModuleParts import ScriptedLoadableModule, ScriptedLoadableModuleTest  # noqa: E402
from SlicerMARLib.Translation import tr as _  # noqa: E402


class MARMambaModule(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        summary = _(
            "Removes the streaks and dark bands that implants cause in CT. Start with GraphMAR, which is usually more "
            "accurate, and choose this one for a second opinion: where the two differ, trust neither."
        )
        ModuleParts.describeModule(parent, "MARMamba", summary)


class MARMambaModuleWidget(ModuleParts.MARWidget):
    logicClass = MARMambaLogic


class MARMambaModuleTest(ScriptedLoadableModuleTest):
    def runTest(self) -> None:
        self.test_tutorial()

    def test_tutorial(self) -> None:
        from SlicerMARLib.SelfTest import clickThroughTutorial

        clickThroughTutorial(self, "MARMambaModule")
