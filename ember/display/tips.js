// The tip that shows exact values. Text goes in by textContent alone, so it stays text.
// A page's scripts are joined into one, and this is the first. It has the helpers of all.
"use strict";

const tip = document.getElementById("tip");
const within = (number, most) => Math.max(0, Math.min(most, number));

function unpack(base64, ArrayType) {
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new ArrayType(bytes.buffer);
}

// `place` is the pointer's event, or what `below` gives.
function showTip(text, place) {
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${within(place.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  const fitsBelow = place.clientY + 16 + tip.offsetHeight < innerHeight;
  const above = (place.top ?? place.clientY) - 8 - tip.offsetHeight;
  tip.style.top = `${fitsBelow ? place.clientY + 16 : Math.max(0, above)}px`;
}

function below(element) {
  const { left, top, bottom } = element.getBoundingClientRect();
  return { clientX: left, clientY: bottom - 8, top };
}

function tipOf(element) {
  const map = element.closest("table.map");
  if (!map) return element.dataset.tip;
  const row = element.parentElement.cells[0].textContent;
  const column = map.rows[0].cells[element.cellIndex].textContent;
  const { name, rows, columns } = map.dataset;
  return `${name && `${name}: `}${rows} ${row}, ${columns} ${column}\n${element.dataset.tip}`;
}

function pointAt(element, place) {
  // A node's long tip would hide the very edges that it lists.
  const picture = element?.matches(".node") && element.closest("svg");
  showTip(element && tipOf(element), picture ? { ...below(picture), clientX: place.clientX } : place);
  pickOut(element);
}

document.documentElement.addEventListener("mouseleave", () => pointAt(null));
document.addEventListener("mousemove", (event) => {
  if (event.target.closest?.("#attention")) return;
  const element = event.target.closest?.("[data-tip]");
  pointAt(element?.closest(".network .lines") ? nearestEdge(event) : element, event);
});
