"""Metal artifact reduction on 3D Slicer's volume nodes. Importing it loads neither Qt nor torch."""

from SlicerMARLib.MARLogic import GraphMARLogic, MARLogic, MARMambaLogic
from SlicerMARLib.Nodes.OutputNodes import OutputNodes

__all__ = ["GraphMARLogic", "MARLogic", "MARMambaLogic", "OutputNodes"]
