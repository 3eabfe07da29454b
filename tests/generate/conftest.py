import shutil

import pytest
from support.language_models import write_chat_folder


@pytest.fixture(autouse=True)
def _cached(unextended):
    """So that the tests' many folders share a few compiles."""


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    return write_chat_folder(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def folder(pristine, tmp_path):
    """A chat model that the test may change."""
    return shutil.copytree(pristine, tmp_path / "chat")
