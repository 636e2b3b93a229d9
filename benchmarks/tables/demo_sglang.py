"""The times of `make demo`, from the report of `echodraft demo`."""

from benchmarks.tables import markdown, span

ROUGH_NOISE = 0.3


def table(results):
    def cell(figures):
        time, per_step = figures["token_ms"], figures["tokens_per_step"]["median"]
        spread = f" ({span([time['min'], time['max']], '.0f')})" * (figures["repeats"] > 1)
        return f"{time['median']:.0f}{spread}", f"{per_step:.2f}"

    rows = []
    for name, servers in results["groups"].items():
        times, per_step = zip(*map(cell, servers.values()), strict=True)
        rows.append([name.capitalize(), *times, *per_step[1:]])
    plain, *others = results["total_work"]
    header = f"TPOT in ms, {plain}", *others, f"Tokens a step, {others[0]}", *others[1:]
    return markdown(["Requests", *header], rows)


def remarks(results):
    """A run in which any token differs is not saved."""
    plain = next(iter(results["total_work"]))
    times = [servers[plain]["token_ms"] for servers in results["groups"].values()]
    noise = max(time["max"] / time["min"] for time in times) - 1
    text = "Every greedy token is plain decoding's."
    text += f" Plain decoding's own TPOT varied by up to {noise:.0%} between runs."
    if noise > ROUGH_NOISE:
        text += "\n**So take these times as rough.**"
    return text


def speedup(results, group, server):
    """The server's median TPOT over ours."""
    times = {name: row["token_ms"]["median"] for name, row in results["groups"][group].items()}
    return f"{times[server] / times['echodraft']:.1f}x"
