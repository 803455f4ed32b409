"""The table and the chart of docs/performance.md."""

import itertools

from matplotlib.figure import Figure

CHART_SECONDS = 7


def ratio(row):
    return row["peer"]["seconds"] / row["ours"]["seconds"] if "ours" in row and "peer" in row else None


def cell(row):
    """Times the peer's speed, with times real time in brackets."""
    if row is None or "ours" not in row:
        return "–"
    mine = row["ours"]["seconds"]
    pace = f"{row['audio_seconds'] / mine:.3g}" if row["audio_seconds"] else f"{mine:.3g} s"
    pace = f"{float(pace):.0f}" if "e+" in pace else pace
    return f"**{ratio(row):.2f}x** ({pace})" if ratio(row) else f"({pace})"


def table(rows, columns):
    lines, groups = [], {}
    for row in rows:
        groups.setdefault((row["work"], row["interface"], row["against"] or "–"), []).append(row)
    for names, group in groups.items():
        cells = [
            cell(next((row for row in group if all(row[key] == value for key, value in column.items())), None))
            for column in columns.values()
        ]
        measured = [row for row in group if "ours" in row]
        largest = max(measured, key=lambda row: ("peer" in row, row["audio_seconds"] or 0))
        memory = " / ".join(f"{largest[side]['mb']:.0f}" for side in ("ours", "peer") if side in largest)
        lines.append(
            [*names, *cells, memory + (f" at {largest['audio_seconds']:g} s" if largest["audio_seconds"] else "")]
        )
    head = ["work", "through", "against", *columns, "peak MB, ours / peer's"]
    return "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *lines])


def chart(rows):
    shown = [row for row in rows if ratio(row) and row["audio_seconds"] in (CHART_SECONDS, None)]
    names = list(dict.fromkeys(f"{row['work']} ({row['interface']}) against {row['against']}" for row in shown))
    axes = (figure := Figure((9, 1.2 + 0.28 * len(names)), layout="constrained")).subplots()
    for threads, marker in ((1, "o"), (2, "x")):
        points = [
            (ratio(row), names.index(f"{row['work']} ({row['interface']}) against {row['against']}"))
            for row in shown
            if row["threads"] == threads
        ]
        axes.plot(
            [x for x, _ in points], [y for _, y in points], marker, label=f"{threads} thread{'s' * (threads > 1)}"
        )
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set(
        xscale="log", xlabel=f"times the peer's speed, on {CHART_SECONDS} s of audio", ylim=(len(names) - 0.5, -0.5)
    )
    axes.set_xticks(ticks := [1, 2, 3, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.grid(color="0.9")
    axes.legend()
    return figure


def write_report(rows, folder):
    fixed = [row for row in rows if row["work"] in ("--help", "prepare", "training step")]
    varying = [row for row in rows if row not in fixed]
    threads, lengths = (
        sorted({row[key] for row in part}) for key, part in (("threads", rows), ("audio_seconds", varying))
    )
    by_length = {
        f"{seconds:g} s, {count}t": {"audio_seconds": seconds, "threads": count}
        for count, seconds in itertools.product(threads, lengths)
    }
    (folder / "cpu.md").write_text(
        table(varying, by_length) + "\n" + table(fixed, {f"{count}t": {"threads": count} for count in threads})
    )
    chart(rows).savefig(folder / "cpu.png", dpi=100)
