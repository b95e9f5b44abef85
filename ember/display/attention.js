// Draws the patterns of attention heads, and colours the text by them.

const MAP_PIXELS = 520;
const MOST_CELL_PIXELS = 26;
const LABEL_PIXELS = 12; // A smaller cell has no room for its token beside it.
const LABELS_WIDTH = 130;

// A head has the rows of its lower triangle. On a thinned page it has instead, for each query,
// the `kept` largest weights, largest first, and their keys. A span of the text may hold several
// tokens, and `stops` has the position that follows each span.
function showAttention({ labels, limits: [low, high], kept, ramps, stops, heads: packed }) {
  const count = labels.length;
  const heads = packed.map(([name, weights, keys]) => ({
    name,
    weights: unpack(weights, Float32Array),
    keys: unpack(keys, Uint16Array),
  }));
  const canvas = document.getElementById("pattern");
  const spans = [...document.querySelectorAll("#attention .text span")];
  const positionsOf = (span) => Array.from({ length: stops[span] - (stops[span - 1] ?? 0) }, (_, i) => (stops[span - 1] ?? 0) + i);
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const rgbs = ramps.map((ramp) => ramp.map((colour) => [1, 3, 5].map((i) => parseInt(colour.slice(i, i + 2), 16))));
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

  // Where several cells share a pixel, the largest shows. Cells that were left out have the
  // lowest colour, and those above the diagonal are clear.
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
    const rgb = rgbs[Number(dark.matches)];
    for (let row = 0; row < side; row++) {
      for (let at = row * side; at <= row * side + row; at++) {
        image.data.set([...rgb[Math.max(0, shades[at])], 255], 4 * at);
      }
    }
    target.width = target.height = side;
    target.getContext("2d").putImageData(image, 0, 0);
  }

  function colourText(query) {
    const shades = new Int16Array(count).fill(-1);
    forEachKey(head, query, (key, weight) => (shades[key] = shadeOf(weight)));
    spans.forEach((span, index) => {
      const own = positionsOf(index);
      const shade = Math.max(...own.map((position) => shades[position]));
      const colours = `background:${ramps[0][shade]};--d:${ramps[1][shade]};color:${shade > 160 ? "#fff" : "#111"}`;
      span.style.cssText = shade < 0 ? "" : colours;
      span.classList.toggle("later", own[0] > query);
      span.classList.toggle("query", own.includes(query));
    });
  }

  function choose(chosen) {
    head = chosen;
    for (const each of heads) each.button.setAttribute("aria-pressed", each === head);
    document.getElementById("head").textContent = `Head ${head.name}`;
    paint(canvas, head, count);
    colourText(heldQuery ?? count - 1);
  }

  function paintAll() {
    for (const each of heads) paint(each.button.firstChild, each, Math.min(count, 56));
    choose(head);
  }

  for (const each of heads) {
    each.button = document.createElement("button");
    each.button.append(document.createElement("canvas"), each.name);
    each.button.onclick = () => choose(each);
    document.getElementById("heads").append(each.button);
  }
  const room = document.getElementById("attention").clientWidth;
  const cellPixels = Math.min(MOST_CELL_PIXELS, Math.floor(Math.min(MAP_PIXELS, room - LABELS_WIDTH) / count));
  const hasLabels = cellPixels >= LABEL_PIXELS;
  canvas.style.width = `${count * (hasLabels ? cellPixels : Math.max(1, Math.floor(MAP_PIXELS / count)))}px`;
  for (const label of hasLabels ? labels : []) {
    for (const side of ["queries", "keys"]) {
      document.getElementById(side).appendChild(document.createElement("span")).textContent = label;
    }
  }

  function pointAtCell(query, key, place) {
    showTip(describe(query, key), place);
    colourText(heldQuery ?? query);
  }
  canvas.onmousemove = (event) => {
    const box = canvas.getBoundingClientRect();
    const at = (offset) => within(Math.floor((offset * count) / box.width), count - 1);
    pointAtCell(at(event.clientY - box.top), at(event.clientX - box.left), event);
  };

  const cursor = document.getElementById("cursor");
  let [atQuery, atKey] = [count - 1, 0];
  function moveCursor(down, across) {
    atQuery = within(atQuery + down, count - 1);
    atKey = within(atKey + across, atQuery);
    const [top, left, side] = [atQuery, atKey, 1].map((cells) => `${(100 * cells) / count}%`);
    Object.assign(cursor.style, { top, left, width: side, height: side });
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
    pointAtCell(atQuery, atKey, below(cursor));
  }
  canvas.onfocus = () => canvas.matches(":focus-visible") && moveCursor(0, 0);
  canvas.onkeydown = (event) => {
    if (!moveOf(event)) return;
    event.preventDefault();
    moveCursor(...moveOf(event));
  };

  spans.forEach((span, index) => {
    const own = positionsOf(index);
    const point = (place) => {
      const query = heldQuery ?? own.at(-1);
      colourText(query);
      showTip(own.map((key) => describe(query, key)).filter(Boolean).join("\n"), place);
    };
    span.onmousemove = point;
    span.onfocus = () => point(below(span));
    span.onclick = () => {
      heldQuery = heldQuery === own.at(-1) ? null : own.at(-1);
      colourText(own.at(-1));
    };
  });
  for (const each of [canvas, ...spans]) each.onmouseleave = () => showTip("");
  dark.onchange = paintAll;
  paintAll();
}

const data = document.getElementById("data");
if (data) showAttention(JSON.parse(data.textContent));
