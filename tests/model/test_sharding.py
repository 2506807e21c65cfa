from pathlib import Path

import pytest

from tests.helpers import python


@pytest.mark.slow
def test_sharded_on_four_virtual_devices():
    """JAX fixes its devices at start-up, so those tests get a process of their own."""
    file = str(Path(__file__).with_name("four_devices.py"))
    code, *output = python("-m", "pytest", file, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert code == 0, output
