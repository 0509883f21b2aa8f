"""Runs the notebooks, and fails if one raises. It needs the `notebooks` extra."""

import argparse
import base64
import io
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

WIDGET = "application/vnd.jupyter.widget-view+json"


def tidy(cell):
    """Drops progress bars, which are dead once saved. A palette cuts a plot's bytes to a third."""
    cell.outputs = [output for output in cell.outputs if WIDGET not in output.get("data", {})]
    for output in cell.outputs:
        if png := output.get("data", {}).get("image/png"):
            image, small = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
            image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(small, "png")
            output.data["image/png"] = base64.b64encode(small.getvalue()).decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--save", action="store_true", help="write the outputs into each file")
    parser.add_argument("--limit", type=int, default=300, help="the seconds that each may take")
    options = parser.parse_args()
    for path in options.paths or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook, start = nbformat.read(path, as_version=4), time.monotonic()
        settings = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        NotebookClient(notebook, timeout=options.limit, **settings).execute(cwd=path.parent)
        seconds = time.monotonic() - start
        print(f"{path.name}: {seconds:.0f} s", flush=True)
        if options.save:
            for cell in notebook.cells:
                if cell.cell_type == "code":
                    tidy(cell)
            nbformat.write(notebook, path)
        if seconds > options.limit:
            sys.exit(f"{path.name} took more than --limit={options.limit} seconds.")


if __name__ == "__main__":
    main()
