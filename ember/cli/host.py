"""Describes the machine that a timing came from."""

import os
import platform
import re
from pathlib import Path

import ember
from ember.formats.json_files import Json
from ember.api.recording import describe_runtime


def describe_host(model: ember.Model) -> Json:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    runtime = describe_runtime(model._backend)
    return {
        "cpu": named[1] if named else platform.machine(),
        "logical_cpus": os.cpu_count(),
        "os": platform.platform(),
        "python": platform.python_version(),
        **{key: value for key, value in runtime.items() if not key.startswith("rayon")},
    }
