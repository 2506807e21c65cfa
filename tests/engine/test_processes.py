import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoint_files import tensors_of, write_checkpoint
from tests.helpers import python, small_model


@pytest.mark.slow
def test_two_processes_share_a_model_and_decide_alike(tmp_path):
    write_checkpoint(tmp_path, tensors_of(small_model()))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"

    def start(number):
        arguments = "-m", "tests.engine.two_processes", address, number, str(tmp_path)
        return python(*arguments, timeout=200, JAX_PLATFORMS="cpu")

    with ThreadPoolExecutor() as threads:
        outcomes = list(threads.map(start, "01"))
    assert [code for code, *_ in outcomes] == [0, 0], "\n".join(error for *_, error in outcomes)
    first, second = (json.loads(output.splitlines()[-1]) for _, output, _ in outcomes)
    assert first == second
    assert first["stats"]["evicted_tokens"] > 0
    assert first["stats"]["expired_tokens"] > 0
