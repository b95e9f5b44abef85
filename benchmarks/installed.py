"""What `ember info` says. compare_commits.py runs earlier releases, whose insides differ."""

import subprocess
import sys
from functools import cache


@cache
def info():
    lines = subprocess.check_output([sys.executable, "-Pm", "ember", "info"], text=True)
    return {
        key: value.strip() for key, _, value in (row.partition(":") for row in lines.splitlines())
    }
