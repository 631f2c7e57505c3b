"""`tfgrad2 check` against `tf_upgrade_v2` on a large tree.

    python benchmarks/check_speed.py [FOLDER]

The tree is the installed `keras` package by default. The ratio is of CPU times, start-up included, since
those hold still on a busy machine. The target is 20.
"""

import importlib.util
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 20

# The tf_upgrade_v2 command abandons the tree at the first file that it fails on, so this goes file by file.
UPGRADE = """
import pathlib, sys
from tensorflow.tools.compatibility import ast_edits, tf_upgrade_v2
upgrader, failures = ast_edits.ASTCodeUpgrader(tf_upgrade_v2.TFAPIChangeSpec()), 0
for path in pathlib.Path(sys.argv[1]).rglob("*.py"):
    try:
        upgrader.process_file(str(path), sys.argv[2])
    except Exception:
        failures += 1
print(f"tf_upgrade_v2 failed on {failures} files")
"""


def measure(arguments, statuses):
    """The CPU and wall seconds of `python ARGUMENTS`, and what it printed."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime, time.perf_counter()

    start = clocks()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode not in statuses:
        sys.exit(done.stdout + done.stderr)
    return [after - before for before, after in zip(start, clocks())], done.stdout


def main():
    source = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(importlib.util.find_spec("keras").origin).parent
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        shutil.copytree(source, tree, ignore=shutil.ignore_patterns("__pycache__"))
        scripts = list(tree.rglob("*.py"))
        print(f"{source.name}: {len(scripts)} files, {sum(p.stat().st_size for p in scripts) / 1e6:.1f} MB")
        runs = [measure(["-m", "tfgrad2", "check", tree], (0, 1))[0] for _ in range(3)]
        check = [statistics.median(times) for times in zip(*runs)]
        upgrade, output = measure(["-c", UPGRADE, tree, Path(scratch, "upgraded.py")], (0,))
    print(output.splitlines()[-1])
    for name, (cpu, wall) in (("tfgrad2 check", check), ("tf_upgrade_v2", upgrade)):
        print(f"{name}  {cpu:7.2f} s CPU  {wall:7.2f} s wall")
    print(f"check is {upgrade[0] / check[0]:.0f} times as fast (target: {TARGET})")


if __name__ == "__main__":
    main()
