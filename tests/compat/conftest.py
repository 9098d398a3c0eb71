import pytest

from tests.compat.releases import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """Each pinned release's folder in turn."""
    return request.param
