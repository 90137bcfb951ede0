"""The packages' import graph, with the imports inside functions and under TYPE_CHECKING."""

import graphlib

import grimp
import pytest

PACKAGES = ("tunefarm", "tunefarm_api", "tunefarm_tracker", "tunefarm_agent")


def import_cycle(*packages):
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_modules_import_each_other():
    cycle = import_cycle(*PACKAGES)
    assert not cycle, " imports ".join(cycle)


@pytest.mark.parametrize("block", ["def late():", "from typing import TYPE_CHECKING\nif TYPE_CHECKING:"])
def test_a_deferred_import_counts_toward_a_cycle(tmp_path, monkeypatch, block):
    (package := tmp_path / "circular").mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("import circular.second\n")
    (package / "second.py").write_text(f"{block}\n    import circular.first\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(import_cycle("circular")) == {"circular.first", "circular.second"}
