// The keyboard. An element with `data-keys` is one stop for Tab, and the arrows move within it.

const FAR = 1e9;
const MOVES = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [-10, 0],
  PageDown: [10, 0],
  Home: [0, -FAR],
  End: [0, FAR],
};

// How far a key moves, down and across.
function moveOf(event) {
  return event.altKey || event.ctrlKey || event.metaKey ? undefined : MOVES[event.key];
}

// A table's cells are moved among by row and column, and all else in the order of the page.
function neighbour(items, item, [down, across]) {
  if (item.tagName !== "TD") return items[within(items.indexOf(item) + down + across, items.length - 1)];
  const line = items.filter((each) => (down ? each.cellIndex === item.cellIndex : each.parentElement === item.parentElement));
  return line[within(line.indexOf(item) + down + across, line.length - 1)];
}

for (const group of document.querySelectorAll("[data-keys]")) {
  const items = [...group.querySelectorAll(group.dataset.keys)];
  if (group.closest(".scatter")) items.reverse(); // The largest points are drawn last.
  items.forEach((item, index) => {
    if (index === 0 || item.tagName === "BUTTON") item.tabIndex = index ? -1 : 0;
  });
  group.addEventListener("keydown", (event) => {
    const item = event.target;
    if (moveOf(event)) {
      event.preventDefault();
      const next = neighbour(items, item, moveOf(event));
      for (const old of group.querySelectorAll('[tabindex="0"]')) old.tabIndex = -1;
      next.tabIndex = 0;
      next.focus();
    } else if (event.key === "Enter" && item.tagName !== "BUTTON") {
      item.dispatchEvent(new MouseEvent("click", { bubbles: true }));
    }
  });
}

// Not every browser lets the keyboard into a box that scrolls.
for (const box of document.querySelectorAll(".panels, .cases, .prompt")) {
  const scrolls = box.scrollHeight > box.clientHeight + 4 || box.scrollWidth > box.clientWidth + 4;
  if (scrolls && !box.querySelector("[tabindex]")) box.tabIndex = 0;
}

document.addEventListener("focusin", ({ target }) => {
  if (!target.matches("[data-tip]:focus-visible")) return;
  target.scrollIntoView({ block: "nearest", inline: "nearest" });
  pointAt(target, below(target));
});
document.addEventListener("focusout", () => pointAt(null));
document.addEventListener("keydown", (event) => event.key === "Escape" && pointAt(null));
