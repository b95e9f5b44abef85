"""What frozen/regenerate_circuits.py and the tests of circuits share. Imports no ember or torch."""

import tiny


def _pair(first, length, changed):
    clean = tiny.IDS[first : first + length]
    corrupt = [(token + 100 * (i in changed)) % tiny.VOCAB_SIZE for i, token in enumerate(clean)]
    return clean, corrupt, tiny.IDS[-1 - first], tiny.IDS[-2 - first]


#: Clean, corrupt, right and wrong. They differ in the middle, from the start, and only at the end.
PAIRS = [_pair(0, 9, [4]), _pair(10, 5, [0, 3]), _pair(20, 7, [6])]
SIZES = [30, 60, 120]
FAMILIES = ["gpt2", "llama", "llama3", "llama2_linear", "qwen2", "qwen3"]
FAMILIES += ["gptneox", "gptneox_serial", "mistral3", "phi3", "smollm3", "qwen3moe", "gpt_oss"]
FAMILIES += ["gemma2", "gemma3", "olmo3", "olmoe", "lfm2", "lfm2moe"]
#: A model, a metric, and the steps of EAP-IG or None for EAP.
CASES = [(name, "difference", 5) for name in FAMILIES]
CASES += [(name, "difference", None) for name in ("gpt2", "gptneox", "qwen3", "gemma2", "olmo3")]
CASES += [("gpt2", "kl", 3), ("qwen3", "answer", 7), ("llama", "loss", None)]
CASES += [("gemma3", "answer", 7)]


def key(case, part):
    return ".".join(map(str, [*case, part]))
