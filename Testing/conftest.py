import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data, which is not part of the repository."""
    folder = os.environ.get("CTMAR_SHARED")
    if not folder or not Path(folder, "data").is_dir():
        pytest.skip("CTMAR_SHARED does not name the folder of outside data")
    return Path(folder)


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """A folder with one small metal-free volume."""
    import numpy as np

    from training_data import metal_free

    folder, (hu, spacing) = tmp_path_factory.mktemp("clean"), metal_free()
    np.savez(folder / "phantom.npz", hu=hu, spacing=spacing)
    return folder


@pytest.fixture(scope="session")
def cases(clean, tmp_path_factory):
    """Six training cases simulated from it."""
    from training.data.cases import simulate_folder
    from training_data import SMALL

    folder = tmp_path_factory.mktemp("cases")
    simulate_folder(clean, folder, 6, SMALL)
    return folder
