import importlib
import os
import sys
import tempfile

import numba
import pytest

from ctmar import kernels
from ctmar.kernels import cache

SOURCE = """
from ctmar.kernels.cpu import kernel
from ctmar.kernels.sample_helper import step

@kernel
def following(x):
    return step(x)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import a kernel afresh, as a new process would, with a helper in another file that adds a number."""
    for name in "install", "temporary":
        (tmp_path / name).mkdir()
    (tmp_path / "install/sample.py").write_text(SOURCE)
    monkeypatch.setattr(kernels, "__path__", [*kernels.__path__, str(tmp_path / "install")])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)

    def load(number=1):
        helper = f"from ctmar.kernels.vectors import routine\nstep = routine(lambda x: x + {number})"
        (tmp_path / "install/sample_helper.py").write_text(helper)
        monkeypatch.setattr(numba.config, "CACHE_DIR", "")
        for name in "sample", "sample_helper":
            sys.modules.pop(f"ctmar.kernels.{name}", None)
        cache._checksum.cache_clear()
        importlib.invalidate_caches()
        return importlib.import_module("ctmar.kernels.sample").following

    return load


@pytest.fixture
def read_only(tmp_path, monkeypatch):
    """Files stand where folders would be made, since permissions do not stop root."""
    (tmp_path / "install/__pycache__").touch()
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path / "install/sample.py"))


def test_an_edited_helper_is_compiled_again(load):
    assert (load(1)(5), load(2)(5)) == (6, 7)


@pytest.mark.skipif(os.name != "posix", reason="the home folder cannot be moved this way")
class TestWithReadOnlyInstallAndHome:
    def test_kernels_are_kept_in_a_private_folder(self, load, read_only, tmp_path):
        first, second = load(), load()
        assert first(5) == second(5) == 6 and second.stats.cache_hits
        assert [folder.stat().st_mode & 0o777 for folder in (tmp_path / "temporary").iterdir()] == [0o700]

    def test_a_folder_that_others_can_write_is_not_used(self, load, read_only, tmp_path):
        folder = tmp_path / f"temporary/ctmar-kernels-{os.getuid()}"
        folder.mkdir()
        folder.chmod(0o777)
        assert load()(5) == 6 and not list(folder.iterdir())
