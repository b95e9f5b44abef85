"""Rewrites media.npz from transformers. Run it as regenerate.py is run, with Pillow too."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from samples import SIZES, SMOLVLM, WHISPER, noise_picture, pictures, some_of, sound

torch.set_grad_enabled(False)
frozen = {}
processor = transformers.Idefics3Processor(
    Idefics3ImageProcessorPil.from_pretrained(SMOLVLM),
    tokenizer := transformers.AutoTokenizer.from_pretrained(SMOLVLM),
    image_seq_len=64,
    chat_template=tokenizer.chat_template,
)
model = transformers.Idefics3ForConditionalGeneration.from_pretrained(SMOLVLM, dtype=torch.float32)


def prepared(pixels, question, tiles):
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    image = Image.fromarray(pixels)
    return processor(text=text, images=[image], do_image_splitting=tiles, return_tensors="pt")


for size in SIZES:
    inputs = prepared(noise_picture(*size), "Why?", True)
    frozen[f"{size}.ids"] = inputs["input_ids"][0].numpy()
    frozen[f"{size}.pixels"] = some_of(inputs["pixel_values"].numpy())

outputs = {}
model.model.vision_model.post_layernorm.register_forward_hook(
    lambda *a: outputs.update(encoded=a[2])
)
model.model.connector.register_forward_hook(lambda *a: outputs.update(projected=a[2]))
for name, case in pictures().items():
    inputs = prepared(*case)
    n_prompt = inputs["input_ids"].shape[1]
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].numpy()
    print(name, repr(tokenizer.decode(ids[n_prompt:])))
    frozen |= {f"{name}.ids": ids[:n_prompt], f"{name}.answer": ids[n_prompt:]}
    frozen |= {f"{name}.{key}": some_of(values.numpy()) for key, values in outputs.items()}

extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
encoder = transformers.WhisperModel.from_pretrained(WHISPER).encoder
for seconds in (4, 41):
    samples = np.pad(sound(seconds), (0, -seconds % 30 * 16_000))
    whole = extractor(samples, sampling_rate=16_000, truncation=False, padding="longest")
    features = torch.tensor(whole["input_features"][0]).reshape(80, -1, 3000).permute(1, 0, 2)
    frozen[f"{seconds}.features"] = some_of(features.mT.numpy())
    frozen[f"{seconds}.encoded"] = some_of(encoder(features).last_hidden_state.numpy())

np.savez_compressed(Path(__file__).with_name("media.npz"), **frozen)
