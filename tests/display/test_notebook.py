"""Runs cells in a fresh Jupyter kernel."""

import base64
import sys

from jupyter_client.manager import KernelManager

CELLS = {
    "score": ["text/html"],
    "score.top(2)": ["text/html"],
    "score.plot()": ["image/png"],
    "for _ in range(2): score.plot()": ["image/png"] * 2,
    "figure = score.plot('saved.png')": [],
    "figure": ["image/png"],
    "import matplotlib.pyplot as plt; score.plot(ax=plt.subplots()[1])": ["image/png"],
    "score.plot()  # pyplot has now registered a display of its own": ["image/png"],
}


def test_results_and_plots_appear_once(model, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client = manager.blocking_client()

    def outputs_of(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        assert not {"error", "stream"} & {each["msg_type"] for each in messages}
        bundles = [each["content"].get("data", {}) for each in messages]
        return [pair for bundle in bundles for pair in bundle.items() if pair[0] != "text/plain"]

    try:
        client.start_channels()
        client.wait_for_ready(120)
        outputs_of(f"import ember; score = ember.load({str(model.path)!r}, 1).score('xy')")
        for code, expected in CELLS.items():
            outputs = outputs_of(code)
            assert [kind for kind, _ in outputs] == expected, code
            for kind, data in outputs:
                if kind == "image/png":
                    assert base64.b64decode(data).startswith(b"\x89PNG")
                else:
                    assert "“y”" in data
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
