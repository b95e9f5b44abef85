"""In which layers does a picture's colour move from the image's positions to the answer?

python examples/patch_image.py [SMOLVLM_MODEL MMPROJ]   draws patch_image.png, and needs matplotlib
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import ember
from ember.experiments import Edits, Replace

source, mmproj = sys.argv[1:] or ("HuggingFaceTB/SmolVLM-256M-Instruct", None)
model = ember.load(source, mmproj=mmproj)
red_id, blue_id = model.tokenize(" red blue")


def prompt_with_circle(colour):
    y, x = np.mgrid[-128:128, -128:128]
    pixels = np.where((x**2 + y**2 < 90**2)[..., None], colour, 255).astype(np.uint8)
    content = [ember.Image(pixels, tiles=False), "What colour is the circle?"]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": "The circle is"}]


def red_lead(run):
    return run.logits[0, red_id] - run.logits[0, blue_id]


red = model.run(prompt_with_circle([220, 0, 0]), capture=["*:before_layer"])
blue = model.run(prompt_with_circle([0, 0, 220]))
[image], last = red.media_positions, len(red.tokens) - 1
places = {
    "the image": image,
    "the text after it": range(image[-1] + 1, last),
    "the last token": last,
}

figure = Figure((7, 3.6), dpi=100, layout="constrained")
axes = figure.subplots()
for name, positions in places.items():
    leads = [
        red_lead(
            model.run(blue.tokens, experiment=Edits(Replace(site, values, positions=positions)))
        )
        for site, values in red.captures.items()
    ]
    moved = (np.array(leads) - red_lead(blue)) / (red_lead(red) - red_lead(blue))
    axes.plot(moved, marker="o", markersize=3, label=name)
    turned = np.flatnonzero(moved > 0.5)
    print(f"Patching {name} moves the answer halfway to red at layers {turned.tolist()}")
axes.set(
    xlabel="layer patched",
    ylabel="0: blue, 1: red",
    title="A red circle's run, patched into a blue one's",
)
axes.legend(title="positions of")
figure.savefig("patch_image.png")
