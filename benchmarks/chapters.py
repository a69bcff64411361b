"""Each chapter's time and memory, with every slider frame drawn as in the build."""

from collections.abc import Iterator

from benchmarks._measure import ROOT, Row, cold
from companion.publish._contents import chapters

SCRIPT = """
import io, json, os
os.environ.update(COMPANION_STATIC="1", TQDM_DISABLE="1", MPLBACKEND="agg", OPENBLAS_NUM_THREADS="1")
import matplotlib.pyplot as plt
names = {{}}
for cell in json.load(open({notebook!r}, encoding="utf-8"))["cells"]:
    if cell["cell_type"] == "code":
        exec("".join(cell["source"]), names)
        for number in plt.get_fignums():
            plt.figure(number).savefig(io.BytesIO(), dpi=200)
        plt.close("all")
"""


def run() -> Iterator[Row]:
    for chapter in chapters(ROOT):
        cost = cold(SCRIPT.format(notebook=str(chapter.with_suffix(".ipynb"))))
        yield (
            f"chapter `{chapter.parent.name}/{chapter.stem}`",
            f"{cost.cpu_seconds:.0f} s of CPU, {cost.seconds:.0f} s by the clock, {cost.gigabytes:.2f} GB",
            "40 s by the clock, or 80 s if it trains networks; 2 GB",
        )
