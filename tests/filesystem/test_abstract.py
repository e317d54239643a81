"""fsspec's own suites. As in a bucket, a folder exists only while it holds a file."""

import inspect

import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.tests import abstract
from fsspec.tests.abstract.common import GLOB_EDGE_CASES_TESTS

from milepost.filesystem import MilepostFileSystem

pytestmark = pytest.mark.slow
# All of these would take minutes, and they differ mostly in what fsspec itself does.
some_globs = pytest.mark.parametrize("case", GLOB_EDGE_CASES_TESTS["argvalues"][7::17])


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, service):
        return MilepostFileSystem()

    @pytest.fixture
    def fs_path(self, project):
        return f"{project}/run"

    @pytest.fixture
    def local_fs(self):
        return LocalFileSystem(auto_mkdir=True)

    @pytest.fixture
    def supports_empty_directories(self):
        return False


def _call(test, case, request):
    """The case is the test's first arguments, and the rest are fixtures."""
    fixtures = list(inspect.signature(test).parameters)[len(case) :]
    test(*case, *map(request.getfixturevalue, fixtures))


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    @some_globs
    def test_copy_glob_edge_cases(self, case, request):
        _call(super().test_copy_glob_edge_cases, case, request)


class TestPut(abstract.AbstractPutTests, Fixtures):
    @some_globs
    def test_put_glob_edge_cases(self, case, request):
        _call(super().test_put_glob_edge_cases, case, request)


class TestGet(abstract.AbstractGetTests, Fixtures):
    @pytest.fixture
    def fs_glob_edge_cases_files(self, recorder, fs_path, local_glob_edge_cases_files):
        """Here the files are those of one checkpoint."""
        recorder.record_files(local_glob_edge_cases_files, "source")
        return f"{fs_path}/source"

    @some_globs
    def test_get_glob_edge_cases(self, case, request):
        _call(super().test_get_glob_edge_cases, case, request)


class TestOpen(abstract.AbstractOpenTests, abstract.AbstractPipeTests, Fixtures):
    pass
