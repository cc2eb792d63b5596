"""Runs a module's tests in one child process, since a simulated device lasts as long as its own.

    child = Child(__file__)
    teardown_module = child.close

    @child.runs
    def test_something(): ...

Parameters and fixtures are pickled.
"""

import functools
import gc
import multiprocessing
import runpy
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest


class Child:
    def __init__(self, path):
        self._path = path
        self._pool = None

    def runs(self, test):
        @functools.wraps(test)
        def in_child(**arguments):
            if self._pool is None:
                self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            if failure := self._pool.submit(_run, self._path, test.__name__, arguments).result():
                pytest.fail(failure, pytrace=False)

        return in_child

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


@functools.cache
def _load(path):
    names = runpy.run_path(path, run_name="tests_in_child")
    # Collecting is quick once torch's own objects are left out.
    gc.freeze()
    return names


def _run(path, name, arguments):
    try:
        test = _load(path)[name].__wrapped__
        # An earlier test's exception may hold tensors in a cycle.
        gc.collect()
        test(**arguments)
    except BaseException:
        return traceback.format_exc()
    return None
