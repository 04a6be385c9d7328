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
