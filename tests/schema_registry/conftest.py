import pytest

from tests.registry import RegistryNotInstalledError, provide_registry
from tests.schema_registry.support import run_scripted_registry


@pytest.fixture(scope="session")
def registry_url():
    """The URL of a real registry that the tests share."""
    try:
        with provide_registry() as url:
            yield url
    except RegistryNotInstalledError as reason:
        pytest.skip(str(reason))


@pytest.fixture
def scripted_registry():
    with run_scripted_registry() as server:
        yield server
