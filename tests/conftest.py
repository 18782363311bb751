import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `data/` (real labelled data) and `reference/` (the original's outputs)."""
    folder = os.environ.get("UNIPERCEIVER_TEST_DATA")
    if not folder:
        pytest.skip("needs real data and reference outputs: set UNIPERCEIVER_TEST_DATA to the folder that holds them")
    folder = Path(folder).resolve()
    return folder.parent if folder.name == "data" else folder
