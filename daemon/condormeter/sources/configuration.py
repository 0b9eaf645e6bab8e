"""Try a file with HTCondor's own parser. It runs as a program of its own, as the bindings exit on a bad file."""

import os
import re
import subprocess
import sys
from pathlib import Path

_EXPRESSION = re.compile(r"(?m)^ *(?:REQUIREMENTS|SET \w+|EVALMACRO \w+ =) (.*)")


def fault_in(path: Path) -> str | None:
    """Return why HTCondor would refuse a configuration file, or None."""
    variables = {name: value for name, value in os.environ.items() if not name.upper().startswith("_CONDOR_")}
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        env=variables | {"CONDOR_CONFIG": str(path)},
        capture_output=True,
        text=True,
        check=False,
    )
    return " ".join(done.stderr.split())[-400:] or f"exit code {done.returncode}" if done.returncode else None


def _parse_expressions() -> None:
    import classad2
    import htcondor2

    for name in htcondor2.param:
        if re.match("(?i)SYSTEM_PERIODIC_HOLD_Condormeter", name):
            classad2.ExprTree(str(htcondor2.param[name]))
    for source in _EXPRESSION.findall(Path(os.environ["CONDOR_CONFIG"]).read_text()):
        classad2.ExprTree(re.sub(r"\$\(\w+\)", "0", source))


if __name__ == "__main__":
    _parse_expressions()
