// A page's tips and its attention patterns. Text goes in by textContent alone, so it stays text.
"use strict";

const MAP_PIXELS = 520;
const MOST_CELL_PIXELS = 26;
const LABEL_PIXELS = 12; // A smaller cell has no room for its token beside it.

const tip = document.getElementById("tip");

function showTip(text, event) {
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  const fitsBelow = event.clientY + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${fitsBelow ? event.clientY + 16 : event.clientY - 8 - tip.offsetHeight}px`;
}

function tipOf(element) {
  const map = element.closest("table.map");
  if (!map) return element.dataset.tip;
  const row = element.parentElement.cells[0].textContent;
  const column = map.rows[0].cells[element.cellIndex].textContent;
  const { name, rows, columns } = map.dataset;
  return `${name && `${name}: `}${rows} ${row}, ${columns} ${column}\n${element.dataset.tip}`;
}

// Pointing at a node of a circuit fades the edges that do not touch it.
function focusOn(node) {
  for (const edge of document.querySelectorAll(".edge")) {
    const touches = edge.dataset.from === node || edge.dataset.to === node;
    edge.classList.toggle("faint", Boolean(node) && !touches);
  }
}

document.documentElement.addEventListener("mouseleave", () => showTip(""));
document.addEventListener("mousemove", (event) => {
  if (event.target.closest?.("#attention")) return;
  const element = event.target.closest?.("[data-tip]");
  showTip(element && tipOf(element), event);
  focusOn(element?.dataset.node);
});

function unpack(base64, ArrayType) {
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new ArrayType(bytes.buffer);
}

// A head has the rows of its lower triangle. On a thinned page it has instead, for each query,
// the `kept` largest weights, largest first, and their keys.
function showAttention({ labels, limits: [low, high], kept, ramp, heads: packed }) {
  const count = labels.length;
  const heads = packed.map(([name, weights, keys]) => ({
    name,
    weights: unpack(weights, Float32Array),
    keys: unpack(keys, Uint16Array),
  }));
  const canvas = document.getElementById("pattern");
  const tokens = [...document.querySelectorAll("#attention .text span")];
  const rgb = ramp.map((colour) => [1, 3, 5].map((i) => parseInt(colour.slice(i, i + 2), 16)));
  const shadeOf = (weight) => Math.round(255 * Math.min(1, Math.max(0, (weight - low) / (high - low) || 0)));
  let head = heads[0];
  let heldQuery = null;

  function forEachKey({ weights, keys }, query, visit) {
    const first = kept ? query * kept : (query * (query + 1)) / 2;
    for (let i = 0; i < (kept || query + 1); i++) {
      const key = kept ? keys[first + i] : i;
      if (key <= query) visit(key, weights[first + i]);
    }
  }

  function describe(query, key) {
    if (key > query) return "";
    let found;
    forEachKey(head, query, (each, weight) => {
      if (each === key) found = weight;
    });
    found ??= `left out of this page, and at most ${head.weights[(query + 1) * kept - 1]}`;
    return `head ${head.name}: query ${labels[query]}, key ${labels[key]}\n${found}`;
  }

  // Where several cells share a pixel, the largest shows. Cells that were left out are white,
  // and those above the diagonal are clear.
  function paint(target, shown, side) {
    const shades = new Int16Array(side * side).fill(-1);
    const pixelOf = (position) => Math.floor((position * side) / count);
    for (let query = 0; query < count; query++) {
      forEachKey(shown, query, (key, weight) => {
        const at = pixelOf(query) * side + pixelOf(key);
        shades[at] = Math.max(shades[at], shadeOf(weight));
      });
    }
    const image = new ImageData(side, side);
    for (let row = 0; row < side; row++) {
      for (let at = row * side; at <= row * side + row; at++) {
        image.data.set([...(rgb[shades[at]] ?? [255, 255, 255]), 255], 4 * at);
      }
    }
    target.width = target.height = side;
    target.getContext("2d").putImageData(image, 0, 0);
  }

  function colourText(query) {
    tokens.forEach((token, position) => {
      token.style.cssText = position > query ? "color:#999" : "";
      token.classList.toggle("query", position === query);
    });
    forEachKey(head, query, (key, weight) => {
      const shade = shadeOf(weight);
      tokens[key].style.cssText = `background:${ramp[shade]};color:${shade > 160 ? "#fff" : "inherit"}`;
    });
  }

  function choose(chosen) {
    head = chosen;
    for (const each of heads) each.button.setAttribute("aria-pressed", each === head);
    document.getElementById("head").textContent = `Head ${head.name}`;
    paint(canvas, head, count);
    colourText(heldQuery ?? count - 1);
  }

  for (const each of heads) {
    const small = document.createElement("canvas");
    paint(small, each, Math.min(count, 56));
    each.button = document.createElement("button");
    each.button.append(small, each.name);
    each.button.onclick = () => choose(each);
    document.getElementById("heads").append(each.button);
  }
  const cellPixels = Math.max(1, Math.min(MOST_CELL_PIXELS, Math.floor(MAP_PIXELS / count)));
  canvas.style.width = `${count * cellPixels}px`;
  for (const label of cellPixels >= LABEL_PIXELS ? labels : []) {
    for (const side of ["queries", "keys"]) {
      document.getElementById(side).appendChild(document.createElement("span")).textContent = label;
    }
  }
  canvas.onmousemove = (event) => {
    const box = canvas.getBoundingClientRect();
    const at = (offset) => Math.max(0, Math.min(count - 1, Math.floor((offset * count) / box.width)));
    const query = at(event.clientY - box.top);
    showTip(describe(query, at(event.clientX - box.left)), event);
    colourText(heldQuery ?? query);
  };
  canvas.onmouseleave = () => showTip("");
  tokens.forEach((token, position) => {
    token.onmousemove = (event) => {
      colourText(heldQuery ?? position);
      showTip(describe(heldQuery ?? position, position), event);
    };
    token.onmouseleave = () => showTip("");
    token.onclick = () => {
      heldQuery = heldQuery === position ? null : position;
      colourText(position);
    };
  });
  choose(head);
}

const data = document.getElementById("data");
if (data) showAttention(JSON.parse(data.textContent));
