"""A picture of a run: its learning curve, and where its time went."""

from isaac_collect.training.run_folder import RunFolder, write_atomically


def save_curves(folder: RunFolder) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed once

    lines = folder.metrics()
    if not lines:
        return
    figure = Figure(figsize=(10, 3.6))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.91, wspace=0.25)
    curve, split = figure.subplots(1, 2, width_ratios=[2, 1])
    scored = [line for line in lines if line["episode_return"] is not None]
    curve.plot([line["steps"] for line in scored], [line["episode_return"] for line in scored])
    curve.set(xlabel="env steps", ylabel="episode return", title="Learning curve")
    if not scored:
        curve.set(xticks=[], yticks=[], title="No whole episode has ended yet")
    names = sorted({name for line in lines for name in line if name.startswith("seconds/")})
    totals = [sum(line.get(name, 0.0) for line in lines) for name in names]
    split.barh([name.removeprefix("seconds/") for name in names], totals)
    split.set(xlabel="seconds", title="Where the time went")
    write_atomically(folder.path / "curves.png", lambda file: figure.savefig(file, format="png", dpi=110))
