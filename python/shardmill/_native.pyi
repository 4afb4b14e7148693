import numpy as np
from numpy.typing import NDArray

__version__: str

def run_command(arguments: list[str]) -> int: ...

class Dataset:
    version: int
    documents: int
    tokens: int
    content_hash: str
    vocab_size: int
    eos_id: int | None
    def __init__(self, location: str, version: int | None) -> None: ...
    def document(self, number: int) -> NDArray[np.int64]: ...
    def origin(self, number: int) -> list[tuple[str, int, str | None]]: ...
    def decode(self, ids: list[int]) -> str: ...
