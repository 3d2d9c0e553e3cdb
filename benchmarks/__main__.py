"""The one command: `python -m benchmarks [SUITE] [NAME ...]`. The default suite is `compare`."""

import argparse
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

from benchmarks import suites

SUITES = [module.name.replace("_", "-") for module in pkgutil.iter_modules(suites.__path__)]


def run(suite, *arguments):
    module = importlib.import_module(f"benchmarks.suites.{suite.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks {suite}",
        description=f"{module.__doc__}\n{inspect.getdoc(module.main) or ''}",
        epilog=f"suites: {', '.join(SUITES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for name, parameter in inspect.signature(module.main).parameters.items():
        default = parameter.default
        if parameter.kind is parameter.VAR_POSITIONAL:
            parser.add_argument("names", nargs="*", metavar=name)
        elif default is False:
            parser.add_argument(f"--{name}", action="store_true")
        else:
            kind = Path if default is None else type(default)
            parser.add_argument(f"--{name}", type=kind, default=default, help=f"default: {default}")
    options = vars(parser.parse_args(arguments))
    module.main(*options.pop("names", ()), **options)


if __name__ == "__main__":
    given = sys.argv[1:]
    if not given or given[0] not in SUITES:
        given.insert(0, "compare")
    run(*given)
