"""The one chart: for each case, a mark for each lock on a common scale of time."""

from .locks import OURS, PEERS

FLOOR = 1e-6  # a logarithmic scale has no zero
TICKS = {1e-6: "≤ 1 µs", 1e-5: "10 µs", 1e-4: "100 µs", 1e-3: "1 ms", 1e-2: "10 ms", 0.1: "100 ms", 1: "1 s"}
COLOURS = ("#e69f00", "#009e73", "#cc79a7", "#d55e00", "#777777")  # apart for colour-blind readers too


def draw(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    # Text as text keeps the file small; with a fixed salt and no metadata, equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9}):
        figure = Figure(figsize=(8.5, 0.36 * len(rows) + 1), layout="constrained")
        axes = figure.subplots()

        def mark(name, values, offset, **style):
            points = [(max(v, FLOOR), line + offset) for line, v in enumerate(values) if v is not None]
            axes.plot(*zip(*points, strict=True), linestyle="", label=name, **style)

        mark(OURS, [row.ours for row in rows], 0, marker="o", markersize=9, color="#0072b2")
        for number, (name, marker, colour) in enumerate(zip(PEERS, "s^Dv*", COLOURS, strict=True)):
            values = [row.others[name] for row in rows]
            mark(name, values, (number - 2) * 0.1, marker=marker, markersize=5, color=colour)
        axes.set_xscale("log")
        axes.set_xticks(list(TICKS), list(TICKS.values()))
        axes.set_yticks(range(len(rows)), [row.case for row in rows])
        axes.set_xlabel("further left is better")
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.grid(color="#e4e4e4")
        axes.spines[:].set_visible(False)
        figure.legend(loc="outside upper right", ncols=len(PEERS) + 1, frameon=False, handletextpad=0)
        figure.savefig(path, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
