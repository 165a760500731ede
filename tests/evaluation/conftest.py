import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Features are cached by content, which these tests share."""
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path / "cache"))
