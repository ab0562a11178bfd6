import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    def find(name):
        if not (path := shutil.which(name)):
            hint = "On Debian: apt-get install chromium prometheus"
            pytest.fail(f"These tests need `{name}` on PATH. {hint}", pytrace=False)
        return path

    return find
