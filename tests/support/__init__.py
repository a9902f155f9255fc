"""What more than one test file uses. The shared fixtures are in tests/conftest.py."""

import pytest

# A failed assertion in these modules then shows its values, as one in a test does.
pytest.register_assert_rewrite(
    "tests.support.folders",
    "tests.support.helpers",
    "tests.support.runs",
    "tests.support.templates",
    "tests.support.tolerance",
    "tests.support.training",
)
