// An attribution graph: choosing a node shows its figures, its inputs and its outputs.

if (document.getElementById("graph")) {
  const LISTED = 12; // Edges in each list, until all are asked for.
  const graph = JSON.parse(document.getElementById("graph").textContent);
  const [sources, targets] = [graph.sources, graph.targets].map((text) => unpack(text, Uint16Array));
  const weights = unpack(graph.weights, Float32Array);
  const picture = document.querySelector("svg.nodes");
  const dots = [...picture.querySelectorAll(".dot")];
  const panel = document.getElementById("node");
  const invitation = [...panel.children];
  const short = (number) => String(Number(number.toPrecision(4)));
  let chosen = null;

  function made(tag, text, className = "") {
    return Object.assign(document.createElement(tag), { textContent: text, className });
  }

  // The edges that have `node` among their `ends`, as [the other node, weight], the largest first.
  function edgesAt(node, ends, others) {
    const found = [];
    for (let at = ends.indexOf(node); at >= 0; at = ends.indexOf(node, at + 1)) found.push([others[at], weights[at]]);
    return found.sort((first, second) => Math.abs(second[1]) - Math.abs(first[1]));
  }

  function edgeRow([other, weight]) {
    const { name, what, tokens } = graph.nodes[other];
    const row = made("tr", "");
    const button = made("button", name);
    button.addEventListener("click", () => choose(other, true));
    const number = made("td", short(weight), "number");
    number.dataset.tip = String(weight);
    row.append(number, made("td", ""), made("td", tokens.length ? `${what.split(" at ").slice(1).join(" at ")} → ${tokens.slice(0, 2).join(" ")}` : what, "about"));
    row.cells[1].append(button);
    return row;
  }

  function edgeList(title, edges) {
    const box = made("div", "", title.toLowerCase());
    const total = edges.reduce((sum, [, weight]) => sum + weight, 0);
    const table = made("table", "", "list");
    table.append(...edges.slice(0, LISTED).map(edgeRow));
    box.append(made("h4", `${title}: ${edges.length}${title === "Inputs" && edges.length ? `, which add up to ${short(total)}` : ""}`), table);
    if (edges.length > LISTED) {
      const more = made("button", `Show all ${edges.length}`, "more");
      more.addEventListener("click", () => {
        table.append(...edges.slice(LISTED).map(edgeRow));
        table.rows[LISTED].querySelector("button").focus();
        more.remove();
      });
      box.append(more);
    }
    return box;
  }

  function lines(node, edges) {
    const place = (at) => dots[at].getAttribute("transform").slice("translate(".length, -1);
    return edges.slice(0, 4 * LISTED).reverse().map(([other, weight]) => {
      const line = document.createElementNS(picture.namespaceURI, "path");
      line.setAttribute("d", `M${place(node)}L${place(other)}`);
      line.setAttribute("stroke", graph.colours[Number(weight < 0)]);
      line.setAttribute("stroke-width", 0.3 + 3.2 * Math.abs(weight / edges[0][1]));
      line.dataset.last = Math.max(node, other);
      return line;
    });
  }

  function choose(node, isFromPanel = false) {
    chosen = node;
    picture.classList.toggle("has-choice", node !== null);
    const [inputs, outputs] = [edgesAt(node, targets, sources), edgesAt(node, sources, targets)];
    const joined = new Set([node, ...[inputs, outputs].flatMap((edges) => edges.slice(0, 4 * LISTED).map(([other]) => other))]);
    dots.forEach((dot, at) => {
      dot.classList.toggle("held", at === node);
      dot.classList.toggle("joined", joined.has(at));
    });
    picture.querySelector(".chosen").replaceChildren(...lines(node, inputs), ...lines(node, outputs));
    showStrongest();
    if (node === null) return panel.replaceChildren(...invitation);
    const { name, what, figures, tokens, link } = graph.nodes[node];
    const facts = made("dl", "");
    for (const [key, value] of figures) {
      facts.append(made("dt", key), made("dd", short(value)));
      facts.lastChild.dataset.tip = String(value);
    }
    if (tokens.length) facts.append(made("dt", "promotes"), made("dd", tokens.join(" "), "promotes"));
    if (link) {
      facts.append(made("dt", "Neuronpedia"), made("dd", ""));
      facts.lastChild.append(Object.assign(made("a", "open"), { href: link, target: "_blank", rel: "noreferrer" }));
    }
    panel.replaceChildren(made("h4", `${name}: ${what}`), facts, edgeList("Inputs", inputs), edgeList("Outputs", outputs));
    panel.scrollTop = 0;
    panel.firstChild.tabIndex = -1;
    if (isFromPanel) panel.firstChild.focus({ preventScroll: true });
  }

  const slider = document.getElementById("n-shown");
  function showStrongest() {
    const count = Number(slider.value);
    slider.nextElementSibling.textContent = count;
    dots.forEach((dot, at) => dot.classList.toggle("weak", at >= count && !dot.querySelector("text")));
    for (const line of picture.querySelectorAll(".strongest [data-last]")) line.classList.toggle("weak", line.dataset.last >= count);
  }
  slider.addEventListener("input", showStrongest);
  showStrongest();

  // Tokens are written with · for a space.
  const texts = graph.nodes.map(({ name, what, tokens }) => [name, what, ...tokens].join("\n").toLowerCase().replaceAll("·", " "));
  const finder = document.getElementById("find");
  function matches() {
    const wanted = finder.value.toLowerCase().replaceAll("·", " ");
    const named = graph.nodes.findIndex(({ name }) => name === wanted.trim());
    return named >= 0 ? [named] : dots.map((_, at) => at).filter((at) => wanted && texts[at].includes(wanted));
  }
  finder.addEventListener("input", () => {
    const found = new Set(matches());
    dots.forEach((dot, at) => dot.classList.toggle("found", found.has(at)));
    document.getElementById("found").textContent = finder.value ? `${found.size} found` : "";
  });
  finder.addEventListener("keydown", (event) => event.key === "Enter" && choose(matches()[0] ?? null));

  picture.addEventListener("click", ({ target }) => {
    const node = dots.indexOf(target.closest(".dot"));
    choose(node < 0 || node === chosen ? null : node);
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
}
