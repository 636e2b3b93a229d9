"""The planner's speed-up on simulated servers. A result lists each shape's, with spaces between."""

from benchmarks.tables import markdown


def table(results):
    """For each group of loads and each text, the range over its loads and the shapes."""
    rows = []
    for group, cases in results.items():
        texts = next(iter(cases.values()))
        cells = [[float(x) for case in cases.values() for x in case[t].split()] for t in texts]
        ranges = (f"{min(cell):.2f} to {max(cell):.2f}" for cell in cells)
        rows.append([group, str(len(cases)), *ranges])
    return markdown(["Loads", "Count", *(text.capitalize() for text in texts)], rows)
