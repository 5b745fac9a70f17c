// The words in which the page describes tracks and boxes.

import { isExcluded } from "./store.js";

const STATES = { pending: "waiting to be tracked", absent: "not in this episode", unchecked: "not checked", good: "looks good" };
const ORIGINS = { drawn: "drawn", file: "from the boxes file", detector: "found by the detector", example: "found by example" };
const VERDICTS = {
  pending: "You have corrected this track. Training ignores it until you track again.",
  "no box": "Training has no masks for this object here.",
  flagged: "Training ignores this track unless you accept it.",
  accepted: "You accepted these masks, so training uses them.",
  unchecked: "The score says little about this track. Training uses the masks that it has.",
  good: "No fault was found, so training uses this track.",
  absent: "",
};

const doubtOf = ({ doubt }) => (doubt ? `, ${Math.round(100 * doubt)}% doubt` : "");

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
export const stateOf = (track) => (isExcluded(track) ? "excluded" : track.state);
export const scoreOf = (track) => (["flagged", "good"].includes(track.state) ? track.score.toFixed(2) : track.state === "accepted" ? "✓" : "–");
export const verdictOf = (track) => (isExcluded(track) ? "Training leaves out this whole episode." : VERDICTS[track.state]);
export const briefly = (track) => STATES[stateOf(track)] ?? stateOf(track);

export function describe(track) {
  if (stateOf(track) === "flagged") return `${track.reasons.join(", ")} at frame ${track.frame}`;
  return briefly(track) + (stateOf(track) === "unchecked" ? doubtOf(track) : "");
}

export function describeBox(box) {
  return `Frame ${box.frame}: ${ORIGINS[box.origin]}${doubtOf(box)}, ${box.applied ? "applied" : "pending"}`;
}
