"""Describes the machine that a timing came from."""

import os
import platform

import ember
from ember.api.access import parts_of
from ember.api.recording import describe_runtime
from ember.backends.capacity import cpu_name
from ember.formats.json_files import Json


def describe_host(model: ember.Model) -> Json:
    runtime = describe_runtime(parts_of(model).backend)
    return {
        "cpu": cpu_name(numbered=False),
        "logical_cpus": os.cpu_count(),
        "os": platform.platform(),
        "python": platform.python_version(),
        **{key: value for key, value in runtime.items() if not key.startswith("rayon")},
    }
