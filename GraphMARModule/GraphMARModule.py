"""The GraphMAR module of 3D Slicer."""

import sys
from pathlib import Path
from typing import Any

# Installed, the shared packages lie beside this file. In a checkout they are in Logic.
_checkoutLogic = Path(__file__).resolve().parents[1] / "Logic"
if (_checkoutLogic / "SlicerMARLib").is_dir() and str(_checkoutLogic) not in sys.path:
    sys.path.append(str(_checkoutLogic))

from SlicerMARLib import GraphMARLogic, ModuleParts  # noqa: E402
from SlicerMARLib.ModuleParts import ScriptedLoadableModule, ScriptedLoadableModuleTest  # noqa: E402
from SlicerMARLib.Translation import tr as _  # noqa: E402


class GraphMARModule(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        summary = _(
            "Removes the streaks and dark bands that implants cause in CT. Start with this one: it is usually the more "
            "accurate of the two, above all between several implants, such as two hips or pairs of screws."
        )
        ModuleParts.describeModule(parent, "GraphMAR", summary)
        ModuleParts.registerSample(str(Path(__file__).parent / "Resources/Icons/GraphMARModule.png"))


class GraphMARModuleWidget(ModuleParts.MARWidget):
    logicClass = GraphMARLogic


class GraphMARModuleTest(ScriptedLoadableModuleTest):
    def runTest(self) -> None:
        self.test_tutorial()

    def test_tutorial(self) -> None:
        from SlicerMARLib.SelfTest import clickThroughTutorial

        clickThroughTutorial(self, "GraphMARModule")
