import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


class ThisInterpreter(AsyncKernelManager):
    """An installed kernel named python3 may belong to any environment."""

    kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        language="python",
    )


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_there_are_notebooks():
    assert len(NOTEBOOKS) >= 4


@each_notebook
def test_outputs_are_stored(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert plots(notebook) > 0
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert not [output for output in outputs(notebook) if output.output_type == "error"]


@each_notebook
def test_runs_without_warnings_and_draws_its_plots(path, tmp_path, monkeypatch):
    # A reader's kernel has one device, and shows its plots inline.
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, as_version=4)
    stored = plots(notebook)
    NotebookClient(
        notebook,
        kernel_manager_class=ThisInterpreter,
        startup_timeout=300,
        timeout=600,
        resources={"metadata": {"path": tmp_path}},
    ).execute()
    assert plots(notebook) == stored
    assert not [output for output in outputs(notebook) if "Warning:" in output.get("text", "")]
