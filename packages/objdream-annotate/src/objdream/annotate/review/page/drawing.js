// Lets the user drag a box over the video.

import { decide } from "./decisions.js";
import { $, showMessage } from "./dom.js";
import { player, repaint, seek } from "./player.js";
import { chosen } from "./store.js";

const SMALLEST_DRAG = 8; // A narrower or lower drag, in CSS pixels, is a slip of the hand.
const overlay = $("overlay");
let start = null; // The pointer event, the track and the frame with which the drag began.

function pixel(event) {
  const area = overlay.getBoundingClientRect();
  const [height, width] = player.masks.size;
  const within = (fraction, side) => Math.round(Math.max(0, Math.min(fraction, 1)) * side);
  return [within((event.clientX - area.left) / area.width, width), within((event.clientY - area.top) / area.height, height)];
}

function drag(event) {
  const [x0, y0] = pixel(start.event);
  const [x1, y1] = pixel(event);
  player.dragged = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
  repaint();
}

export function cancelDrag() {
  player.dragged = null;
  repaint();
}

overlay.onpointerdown = (event) => {
  if (player.frame === null || event.button) return;
  seek(player.frame); // This stops the video at the frame that the user sees.
  overlay.setPointerCapture(event.pointerId);
  start = { event, track: chosen(), frame: player.frame };
  drag(event);
};
overlay.onpointermove = (event) => player.dragged && drag(event);
overlay.onpointercancel = cancelDrag;
overlay.onpointerup = (event) => {
  const box = player.dragged;
  if (!box) return;
  cancelDrag();
  const { track, frame } = start;
  const sides = [event.clientX - start.event.clientX, event.clientY - start.event.clientY].map(Math.abs);
  if (Math.min(...sides) < SMALLEST_DRAG) return showMessage("Nothing was drawn. Drag from one corner of the object to the other.");
  const replaces = track.boxes.find((old) => old.origin === "drawn" && old.frame === frame)?.box;
  decide("draw", `${replaces ? "Replaced the" : "Saved a"} box for ${track.phrase} in frame ${frame}`, { frame, box, replaces }, track);
};
