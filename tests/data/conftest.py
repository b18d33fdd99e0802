import pytest

from jagslite.data import load


@pytest.fixture
def load_text(tmp_path):
    """Return a function that writes `content` to the file `name` and loads it."""

    def load_text(content, name="data.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path)

    return load_text
