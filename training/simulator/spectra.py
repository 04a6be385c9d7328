"""Tube spectra and attenuation, from SpekPy and XrayDB."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import numpy as np

ENERGIES_KEV = np.arange(22.5, 140, 5.0)
REFERENCE_KEV = 70.0
TABLES = Path(__file__).with_name("spectra.json")

# Density in g/cm3, and mass fractions.
MATERIALS = {
    "water": (1.0, {"H": 0.112, "O": 0.888}),
    "bone": (1.92, {"H": 0.034, "C": 0.155, "N": 0.042, "O": 0.441, "P": 0.103, "Ca": 0.225}),
    "aluminium": (2.7, {"Al": 1.0}),
    "titanium": (4.45, {"Ti": 0.9, "Al": 0.06, "V": 0.04}),
    "steel": (7.95, {"Fe": 0.66, "Cr": 0.18, "Ni": 0.135, "Mo": 0.025}),
    "cobalt-chrome": (8.3, {"Co": 0.66, "Cr": 0.28, "Mo": 0.06}),
    "zirconia": (6.0, {"Zr": 0.74, "O": 0.26}),
    "amalgam": (11.5, {"Hg": 0.45, "Ag": 0.3, "Sn": 0.15, "Cu": 0.1}),
    "gold": (15.5, {"Au": 0.75, "Ag": 0.15, "Cu": 0.1}),
    "tantalum": (16.6, {"Ta": 1.0}),
    "platinum": (21.4, {"Pt": 0.9, "Ir": 0.1}),
    "barium": (1.3, {"Ba": 0.18, "S": 0.042, "H": 0.078, "O": 0.7}),
    "iodine": (1.38, {"I": 0.25, "H": 0.084, "O": 0.666}),
}


def compute_tables() -> dict[str, dict[str, list[float]]]:
    """What `spectra.json` holds: loading the two libraries would take each worker seconds."""
    import spekpy
    import xraydb

    def attenuation(density: float, fractions: dict[str, float]) -> np.ndarray:
        return (
            density
            / 10
            * np.dot([*fractions.values()], [xraydb.mu_elam(name, ENERGIES_KEV * 1000) for name in fractions])
        )

    def photons(kvp: int) -> np.ndarray:
        energies, fluence = spekpy.Spek(kvp=kvp, th=10).filter("Al", 1.0).get_spectrum()
        counts, _ = np.histogram(energies, np.arange(20, 141, 5), weights=fluence)
        return counts / counts.sum()

    tables = {
        "per_mm": {name: attenuation(*material) for name, material in MATERIALS.items()},
        "photons": {str(kvp): photons(kvp) for kvp in (80, 100, 120, 140)},
    }
    return {
        kind: {name: [float(f"{value:.5g}") for value in values] for name, values in table.items()}
        for kind, table in tables.items()
    }


@functools.cache
def _tables() -> dict[str, dict[str, list[float]]]:
    return json.loads(TABLES.read_text())


def per_mm(material: str) -> np.ndarray:
    """Linear attenuation at each of `ENERGIES_KEV`."""
    return np.array(_tables()["per_mm"][material])


def at_reference(material: str) -> float:
    return float(np.exp(np.interp(REFERENCE_KEV, ENERGIES_KEV, np.log(per_mm(material)))))


def spectrum(kvp: int, aluminium_mm: float, energy_weighted: bool) -> np.ndarray:
    """Each energy's share of the detector's signal in air."""
    signal = np.array(_tables()["photons"][str(kvp)]) * np.exp(-(aluminium_mm - 1) * per_mm("aluminium"))
    signal *= ENERGIES_KEV if energy_weighted else 1
    return signal / signal.sum()


if __name__ == "__main__":
    TABLES.write_text(json.dumps(compute_tables()) + "\n")
