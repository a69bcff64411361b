"""Each chapter's time and memory, with every slider frame drawn as in the build, beside the release's if it has one."""

from collections.abc import Iterator

from benchmarks._measure import RELEASED, ROOT, Row, cold, now_and_released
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
    total = total_before = 0.0
    for chapter in chapters(ROOT):
        notebook = chapter.relative_to(ROOT).with_suffix(".ipynb")
        script, name = (
            SCRIPT.format(notebook=str(notebook)),
            f"chapter `{chapter.parent.name}/{chapter.stem}`, CPU time",
        )
        if (RELEASED / notebook).exists():
            now, before = now_and_released(script)
            total, total_before = total + now.cpu_seconds, total_before + before.cpu_seconds
            yield name, f"{now.cpu_seconds:.0f} s / {before.cpu_seconds:.0f} s, {now.gigabytes:.2f} GB", "2 GB"
        else:
            now = cold(script)
            yield name, f"{now.cpu_seconds:.0f} s, {now.seconds:.0f} s by the clock, {now.gigabytes:.2f} GB", "2 GB"
    if total_before:
        yield "the release's chapters", f"{total:.0f} s / {total_before:.0f} s = {total / total_before:.2f}", "0.5"
