import gc

import pytest


@pytest.fixture(autouse=True)
def without_earlier_engines():
    """An engine that is collected tears down the process's parallel groups, even a later one's."""
    gc.collect()
