import pytest

from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.supervisor.credentials import resolve_access


def test_allowed_hosts_are_normalized_as_a_browser_sends_them():
    settings = resolve_access(Settings(allowed_hosts=("LLM.Example.com.", "*", "my_box.lan")))
    assert settings.allowed_hosts == ("llm.example.com", "*", "my_box.lan")


@pytest.mark.parametrize("name", ["http://a.test", "a.test:80", "*.a.test", "a..test", "é.test"])
def test_an_allowed_host_that_could_never_match_is_refused(name):
    with pytest.raises(StartupError, match=r"--allowed-hosts .*: give \* or"):
        resolve_access(Settings(allowed_hosts=(name,)))
