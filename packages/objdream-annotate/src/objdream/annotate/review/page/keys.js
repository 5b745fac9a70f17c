// The keyboard shortcuts, and the help that lists them.

import { undo } from "./decisions.js";
import { $, element, showMessage } from "./dom.js";
import { cancelDrag } from "./drawing.js";
import { toggleGrid } from "./grid.js";
import { editObject } from "./objects.js";
import { accept, chooseObject, eraseShownBox, goToFault, toggleAbsent, toggleExcluded, withdraw } from "./panel.js";
import { player, step, stepSeconds, togglePlay } from "./player.js";
import { choose, filtered, go, move, needsAttention, place, store } from "./store.js";
import { trackAgain } from "./tracking.js";

const NEXT_STYLE = { outlined: "filled", filled: "hidden", hidden: "outlined" };
const showHelp = () => $("help-dialog").showModal();

function sideways(direction, event) {
  if (place.view === "grid") move(direction);
  else if (event.shiftKey) stepSeconds(direction);
  else step(direction);
}

function nextDoubt() {
  if (move(1, needsAttention)) return;
  const first = filtered().find(needsAttention);
  if (first) choose(first);
  else showMessage("No track needs attention.");
}

// Each row has the keys as the help shows them, what they do, and the action of each key.
const SHORTCUTS = [
  ["↑ ↓", "Previous or next track", { arrowup: () => move(-1), arrowdown: () => move(1) }],
  ["N", "Next track that needs attention", { n: nextDoubt }],
  ["1 to 9", "Choose an object of this episode", Object.fromEntries([..."123456789"].map((key, n) => [key, () => chooseObject(n)]))],
  ["← →", "Previous or next frame, or second with Shift", { arrowleft: (event) => sideways(-1, event), arrowright: (event) => sideways(1, event) }],
  ["Space", "Play or pause", { " ": () => place.view === "grid" || togglePlay() }],
  ["B", "Go to the bad frame", { b: goToFault }],
  ["M", "Outline, fill or hide the masks", { m: () => go({ masks: NEXT_STYLE[place.masks] ?? "outlined" }) }],
  ["G", "One episode or all episodes", { g: toggleGrid }],
  ["A", "Accept the track, or withdraw that with Shift", { a: (event) => (event.shiftKey ? withdraw() : accept()) }],
  ["H", "The object is not in this episode", { h: toggleAbsent }],
  ["X", "Exclude or include the episode", { x: toggleExcluded }],
  ["Delete", "Remove the box in this frame", { delete: eraseShownBox, backspace: eraseShownBox }],
  ["R", "Rename the object", { r: () => editObject("rename") }],
  ["Z or Ctrl+Z", "Undo", { z: undo }],
  ["T", "Track again", { t: trackAgain }],
  ["Esc", "Drop the box that you are drawing", { escape: cancelDrag }],
  ["?", "This help", { "?": showHelp }],
];
const ACTIONS = new Map(SHORTCUTS.flatMap(([, , actions]) => Object.entries(actions)));

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const isTyping = event.target.closest("dialog, input[type=search]");
  const isOperating = event.target.matches("select, input[type=checkbox]") && /^( |arrowup|arrowdown)$/.test(key);
  const isBrowsers = event.altKey || ((event.ctrlKey || event.metaKey) && (key !== "z" || event.shiftKey));
  if (!ACTIONS.has(key) || !store.listing || isTyping || isOperating || isBrowsers) return;
  event.preventDefault();
  // A key that is held down must not make one decision after another.
  if ((event.repeat && !key.startsWith("arrow")) || (player.dragged && key !== "escape")) return;
  ACTIONS.get(key)(event);
});

$("keys").append(...SHORTCUTS.flatMap(([keys, meaning]) => [element("dt", keys), element("dd", meaning)]));
$("help").onclick = showHelp;
