"""Finds a benchmark by name and runs it as a script."""

import ast
import runpy
import sys
from pathlib import Path


def main() -> None:
    modules = {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in modules:
        del sys.argv[1]
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
        return
    asked = name in ("-h", "--help")
    lines = ["usage: scripts/bench NAME [--check] [ARGS]", ""]
    for stem, path in modules.items():
        summary = (ast.get_docstring(ast.parse(path.read_text())) or "").partition("\n")[0]
        lines.append(f"  {stem:12}{summary}")
    if name and not asked:
        lines.append(f"\nThere is no benchmark named {name!r}.")
    print("\n".join(lines), file=sys.stdout if asked else sys.stderr)
    sys.exit(0 if asked else 2)


main()
