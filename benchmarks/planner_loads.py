"""The planner's speed-up over plain decoding on simulated servers, for each load, text and shape.

    python -m benchmarks.planner_loads [--only TEXT] [--seed N] [--no-profiled-contexts] [--save]

The exit code is 1 if any is under 0.97.
"""

import argparse
import sys

from benchmarks.loads.cases import GROUPS
from benchmarks.loads.server import ROOM, SHAPES, TEXTS, Simulated
from benchmarks.results import add_save_option, command_of, save
from benchmarks.tables.planner_loads import table

LEAST = 0.97


def speedup(case, shape, text, seed=0, room=ROOM):
    machine, traffic = case
    return traffic.speedup(Simulated(machine, shape, text, seed, room))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help='of "LOAD: TEXT", such as "one long: chat"')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-profiled-contexts", action="store_true", help="leave them to learn")
    add_save_option(parser)
    args = parser.parse_args()
    if args.save and (args.only or args.seed or args.no_profiled_contexts):
        parser.error("--save takes no other option")
    room, results, least = None if args.no_profiled_contexts else ROOM, {}, LEAST
    print("Shapes:", "; ".join(SHAPES))
    for group, cases in GROUPS.items():
        for name, case in cases.items():
            for text in (each for each in TEXTS if args.only in f"{name}: {each}"):
                row = [round(speedup(case, shape, text, args.seed, room), 3) for shape in SHAPES]
                results.setdefault(group, {}).setdefault(name, {})[text] = " ".join(map(str, row))
                least = min(least, *row)
                print(f"{name:42}{text:8}", *(f"{each:6.3f}" for each in row), flush=True)
    if args.save:
        save("planner_loads", results, command_of("planner_loads"))
        print(table(results))
    return f"a load runs at {least}x plain decoding" if least < LEAST else 0


if __name__ == "__main__":
    sys.exit(main())
