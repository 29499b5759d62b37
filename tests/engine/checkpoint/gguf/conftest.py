import pytest

from tests.support.checkpoints import random_llama
from tests.support.gguf_files import SIZES, convert


@pytest.fixture(scope="session")
def llama():
    """The metadata and the tensors of a small Llama in Q8_0."""
    return convert(random_llama(**SIZES), "llama")
