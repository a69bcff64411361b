"""nbval's run of the notebooks: it names each one, and under `--quick` it also serves the build.

A chapter then runs with the build's settings, and if every cell passes, its outputs go where `make book` finds them.
"""

import os
from unittest import mock

import pytest
from filelock import FileLock
from IPython.core.displayhook import DisplayHook
from nbval.plugin import IPyNbCell, IPyNbFile


class Notebook(IPyNbFile):
    def setup(self):
        # Imported late, because the shape checker must be in place before the package is.
        from companion.publish._execute import chapter_environment

        self.chapter, self.build = self.path.with_suffix(".md"), self.config.rootpath / "_build"
        self.serves_build = self.config.option.quick and self.chapter.exists()
        self.passed = []
        with mock.patch.dict(os.environ, chapter_environment(self.chapter, self.build) if self.serves_build else {}):
            super().setup()

    def teardown(self):
        if self.serves_build and self.passed:
            self.keep_outputs()
        super().teardown()

    def keep_outputs(self):
        from companion.publish._outputs import Outputs, read_chapter

        page = read_chapter(self.chapter)
        cells = [cell for cell in page.cells if cell.cell_type == "code"]
        # The notebook has the page's cells, below one that installs the package, and some with a title added.
        ran = [item for item in self.passed if item.cell_num > 0]
        if [without_title(item.cell.source) for item in ran] != [cell.source for cell in cells]:
            return
        for cell, item in zip(cells, ran, strict=True):
            # nbval keeps no history, which is where IPython looks for the semicolon that hides a cell's value.
            hidden = "execute_result" if DisplayHook.semicolon_at_end_of_expression(cell.source) else ""
            cell.outputs = [output for output in item.test_outputs if output.output_type != hidden]
            cell.execution_count = item.cell_num
        page.metadata.language_info = self.kernel.kc.kernel_info(reply=True)["content"]["language_info"]
        with FileLock(self.build / "executed.lock"):
            Outputs(self.build).keep(self.chapter, page)


def without_title(source):
    return source.partition("\n")[2] if source.startswith("# @title ") else source


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path, parent):
    found = yield
    return [Notebook.from_parent(parent, path=file_path) if isinstance(each, IPyNbFile) else each for each in found]


def pytest_runtest_setup(item):
    # The newest JAX often breaks Flax NNX for a while, and this page is one doctest.
    if item.path.name == "own-model.md":
        pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    yield
    if isinstance(item, IPyNbCell):
        item.parent.passed.append(item)


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.nbval_lax:
        return
    passed, failed = (
        [report.fspath for report in terminalreporter.getreports(outcome)] for outcome in ("passed", "failed")
    )
    notebooks = sorted({*passed, *failed})
    terminalreporter.section(f"nbval ran {len(notebooks)} notebooks")
    for name in notebooks:
        terminalreporter.line(f"{name}: {passed.count(name)} cells passed, {failed.count(name)} failed")
