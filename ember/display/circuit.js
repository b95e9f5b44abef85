// A circuit: which edge is under the pointer, and the edges of one node.

const lines = [...document.querySelectorAll(".edge, .latent")];
const touches = (element, node) => element.dataset.nodes.split(" ").includes(node);
let heldNode = null;

// From the middle of a line, in the picture's units. Its curve moves across at an even pace.
function distanceTo(line, { x, y }) {
  const [left, a, , b, , c, right, d] = line.querySelector("path").getAttribute("d").match(/-?[\d.]+/g).map(Number);
  let least = Infinity;
  for (let at = x - 6; at <= x + 6; at += 0.1) {
    const t = within((at - left) / (right - left), 1);
    const height = (1 - t) ** 3 * a + 3 * t * (1 - t) * ((1 - t) * b + t * c) + t ** 3 * d;
    least = Math.min(least, Math.hypot(left + t * (right - left) - x, height - y));
  }
  return least;
}

function nearestEdge({ clientX, clientY, target }) {
  const point = new DOMPoint(clientX, clientY).matrixTransform(target.getScreenCTM().inverse());
  const near = document.elementsFromPoint(clientX, clientY).filter((each) => each.matches(".reach"));
  const measured = near.map(({ parentElement: line }) => [distanceTo(line, point), line]);
  return measured.sort(([first], [second]) => first - second)[0]?.[1];
}

// An edge stands out while it is pointed at. A node fades the edges that do not touch it, and
// shows those of its own that are otherwise left out.
function pickOut(element) {
  const node = element?.dataset.node ?? heldNode;
  for (const line of lines) {
    line.classList.toggle("pointed", line === element);
    line.classList.toggle("own", Boolean(node) && touches(line, node));
    line.classList.toggle("faint", Boolean(node) && !touches(line, node));
  }
}

for (const element of document.querySelectorAll(".node")) {
  element.addEventListener("click", () => {
    heldNode = heldNode === element.dataset.node ? null : element.dataset.node;
    for (const each of document.querySelectorAll(".node")) each.classList.toggle("held", each.dataset.node === heldNode);
    const rows = [...document.querySelectorAll(".edges [data-nodes]")];
    for (const row of rows) row.hidden = Boolean(heldNode) && !touches(row, heldNode);
    const count = rows.filter((row) => !row.hidden).length;
    document.querySelector(".edges .held").textContent = heldNode ? `: the ${count} at ${heldNode}` : "";
    pickOut(element);
  });
}
