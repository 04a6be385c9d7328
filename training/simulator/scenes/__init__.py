"""Where implants go and what they look like, one kind of scene at a time."""

from __future__ import annotations

from collections.abc import Callable

from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.scenes.agents import bare, barium, iodine
from training.simulator.scenes.dental import dental, teeth
from training.simulator.scenes.devices import blobs, clips, outside, port, skin, wires
from training.simulator.scenes.orthopaedic import hip, knee, pins, plate, spine
from training.simulator.scenes.placing import Implant

Scene = Callable[[Anatomy, Chance], list[Implant]]

WITH_METAL = (spine, hip, knee, plate, pins, dental, blobs, clips, wires, port, skin, outside)
WITHOUT_METAL = (iodine, barium, teeth, bare)
SCENES: dict[str, Scene] = {scene.__name__: scene for scene in (*WITH_METAL, *WITHOUT_METAL)}
