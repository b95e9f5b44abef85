"""Writes a model into a folder as `ollama pull` does."""

import hashlib
import json

LIBRARY = "registry.ollama.ai/library"


def pull(folder, name, config=(), **layers):
    """A layer is a file, a text, or a list of them."""

    def blob(content):
        content = content.encode() if isinstance(content, str) else content.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        (folder / "blobs").mkdir(parents=True, exist_ok=True)
        if not (path := folder / "blobs" / f"sha256-{digest}").exists():
            path.write_bytes(content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", **blob(each)}
        for kind, given in layers.items()
        for each in (given if isinstance(given, list) else [given])
    ]
    (path := folder / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest = {"schemaVersion": 2, "config": blob(json.dumps(dict(config))), "layers": listed}
    path.write_text(json.dumps(manifest))
    return path
