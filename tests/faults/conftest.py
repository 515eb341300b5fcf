import pytest
from support.sandbox import Sandbox


@pytest.fixture
def sandbox(programs):
    return Sandbox(programs)
