"""The command. It imports only the standard library, so it can report whatever else goes wrong."""

import argparse
import json
import math
import platform
import subprocess
import sys
import time
import tomllib
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import gpu_check
from benchmarks.gpu_check.sections import ROOT, SHARES, not_run, run_section, worst

FORMAT, FORMAT_VERSION = "echodraft-gpu-check", 1
EXIT_CODES = {"passed": 0, "failed": 1, "incomplete": 3}
OUTCOMES = ("results", "failed", "skipped")
SECONDS = 500


def vllm_package(text):
    for package in Path(text) / "vllm", Path(text):
        if (package / "v1/worker/gpu/spec_decode").is_dir():
            return str(package.resolve())
    raise argparse.ArgumentTypeError(f"{text} is not vLLM's package, nor a folder that holds it")


def seconds(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not positive and finite")
    return float(text)


def make_parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description=gpu_check.__doc__.splitlines()[0],
        epilog="Exit codes: 0 all passed, 1 a failure, 2 misuse, 3 a case was skipped.",
    )
    add = parser.add_argument
    add("--output", type=Path, default="gpu-check.json", help="the report (default: %(default)s)")
    add("--vllm", type=vllm_package, metavar="FOLDER", help="also time this vLLM's drafters")
    add("--seconds", type=seconds, default=SECONDS, help="the time limit (default: %(default)s)")
    add("--only", nargs="+", choices=SHARES, default=SHARES, help="run only these sections")
    add("--toy", action="store_true", help="tiny sizes on the CPU, in Triton's interpreter")
    return parser


def checkout_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    try:
        command = ["git", "--git-dir", ROOT / ".git", "rev-parse", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:  # no git here
        commit = None
    return {"echodraft": project["version"], "commit": commit, "python": platform.python_version()}


def main(argv=None):
    began, parser = time.monotonic(), make_parser()
    args = parser.parse_args(argv)
    names = [name for name in SHARES if name in args.only]
    sections = {name: not_run("the run ended before this section did") for name in names}
    report = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "status": None,
        "toy": args.toy,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": None,
        "device": None,
        "versions": checkout_versions(),
        "sections": sections,
    }

    def save():
        report["status"] = worst(section["status"] for section in sections.values())
        report["seconds"] = round(time.monotonic() - began, 1)
        try:
            args.output.write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            parser.error(f"cannot write {args.output}: {error.strerror}")

    save()
    for index, name in enumerate(names):
        # What a section leaves of its share goes to the later ones.
        left = max(args.seconds - (time.monotonic() - began), 0)
        limit = left * SHARES[name] / sum(SHARES[later] for later in names[index:])
        print(f"== {name}, for at most {limit:.0f} s", flush=True)
        sections[name], machine = run_section(name, limit, args.toy, args.vllm)
        report["device"] = machine.get("device", report["device"])
        report["versions"] |= machine.get("versions", {})
        save()
        if sections[name]["status"] == "failed" and report["device"] is None:
            break  # the others would fail to start in the same way

    for name, section in sections.items():
        counts = ", ".join(f"{len(section[kind])} {kind}" for kind in OUTCOMES)
        reasons = sorted({entry["reason"] for entry in section["skipped"]})
        errors = [entry["error"].strip().splitlines()[-1] for entry in section["failed"][:1]]
        print("; ".join([f"{name}: {section['status']}", counts, *reasons, *errors]))
    print(f"Wrote {args.output} after {report['seconds']:.0f} s")
    return EXIT_CODES[report["status"]]


if __name__ == "__main__":
    sys.exit(main())
