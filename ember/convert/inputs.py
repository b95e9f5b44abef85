"""Which of a checkpoint's files a conversion reads."""

from pathlib import Path

from ember.formats.output import as_input

#: Patterns for all but the weights.
SETTINGS = (
    *("*config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.j*", "additional_chat_templates/*.jinja"),
)


def inputs_in(folder: Path) -> list[Path]:
    """The files of a checkpoint that a conversion may read. No output may replace them."""
    files = {file for pattern in (*SETTINGS, "*.safetensors*") for file in folder.glob(pattern)}
    return [as_input(file) for file in sorted(files) if file.exists()]
