"""The engine, as the commands start it."""

from typing import Any

from minitransformer.engine.compiling import keep_compiled_code
from minitransformer.engine.engine import Engine


def load_engine(name: str, **options: Any) -> Engine:
    keep_compiled_code()
    return Engine.load(name, **options)
