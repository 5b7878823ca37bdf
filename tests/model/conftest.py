import pytest

from streamrank.model import likelihood


@pytest.fixture(params=["dense", "conjugate_gradients"])
def linear_solver(request, monkeypatch):
    """Run a test with the Newton solver's method for small boards, and that for large ones."""
    if request.param == "conjugate_gradients":
        monkeypatch.setattr(likelihood, "MAX_MATRIX_SIZE", 0)
