"""The notebooks run on their small data. Their cells are plain Python, so they need no kernel."""

import importlib.metadata
import importlib.util
import json
import socket
import subprocess
from pathlib import Path

import jax
import matplotlib
import pytest
from matplotlib import pyplot

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)


def code_cells(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def sources(notebook):
    return ["".join(cell["source"]) for cell in code_cells(notebook)]


def refuse(*args, **kwargs):
    pytest.fail("on small data a notebook must neither download nor install")


@each_notebook
def test_runs_on_small_data(notebook, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DYNAJAX_SMALL_DATA", "1")
    monkeypatch.setattr(socket, "create_connection", refuse)
    monkeypatch.setattr(subprocess, "check_call", refuse)
    monkeypatch.setattr(pyplot, "show", lambda: pyplot.gcf().canvas.draw())
    matplotlib.use("agg")
    pyplot.close("all")

    namespace = {"__name__": "__main__"}
    for number, source in enumerate(sources(notebook), 1):
        exec(compile(source, f"{notebook.name}, code cell {number}", "exec"), namespace)

    output = capsys.readouterr().out
    assert f"jax {jax.__version__}" in output
    assert jax.devices()[0].device_kind in output
    assert pyplot.get_fignums()
    pyplot.close("all")


@each_notebook
def test_is_saved_without_outputs(notebook):
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in code_cells(notebook))


def test_all_four_begin_with_the_same_setup():
    assert len(NOTEBOOKS) == 4
    assert len({tuple(sources(notebook)[:2]) for notebook in NOTEBOOKS}) == 1


def test_the_setup_installs_from_the_source_and_keeps_jax(monkeypatch):
    settings, install = sources(NOTEBOOKS[0])[:2]
    commands, namespace = [], {}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "check_call", commands.append)

    exec(settings, namespace)
    with pytest.raises(RuntimeError, match="SOURCE"):
        exec(install, namespace)
    exec(install, namespace | {"SOURCE": "dynajax.whl"})

    (command,) = commands
    pins = {f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib")}
    assert {"dynajax.whl", *pins} <= set(command)
