import sys
import tomllib
from pathlib import Path

import pytest

from uniperceiver.errors import EXTRAS, InputError, import_extra


def test_a_missing_extra_is_one_line_to_type_with_no_clone(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(InputError, match=r'needs sklearn, from the `demo` extra. Run: pip install "scikit-learn"$'):
        import_extra("sklearn.datasets", "demo", "The demo")


def test_the_extras_are_those_of_the_package():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert EXTRAS | {"dev": project["optional-dependencies"]["dev"]} == project["optional-dependencies"]
