"""python -m fuzz {model,checkpoint,kann} [libFuzzer's options, such as -max_total_time=240]

A failing input is left as `crash-...`; pass that file to run it alone. It needs atheris and the
`test` extra.
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # The seeds are the tests' files.
with atheris.instrument_imports(include=["dunnock"], enable_loader_override=False):
    from fuzz import kann, saved
    from fuzz.choices import Choices

TARGETS = {"model": saved.model, "checkpoint": saved.checkpoint, "kann": kann.model}
LIMITS = ["-timeout=30", "-rss_limit_mb=2048", "-max_len=256", "-len_control=0"]

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    raise SystemExit(__doc__)
folder, outcomes = Path(tempfile.mkdtemp(prefix="dunnock-fuzz-")), Counter[str]()
os.environ["DUNNOCK_CACHE"] = str(folder / "code")


def run(data: bytes) -> None:
    outcomes[TARGETS[sys.argv[1]](Choices(data), folder)] += 1
    if outcomes.total() % 500 == 0:
        print(dict(outcomes), file=sys.stderr)


atheris.Setup([sys.argv[0], *LIMITS, *sys.argv[2:]], run)
atheris.Fuzz()
