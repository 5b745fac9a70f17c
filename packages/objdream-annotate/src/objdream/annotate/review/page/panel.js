// The panel beside the video: the legend, the chosen track's faults and boxes, and the decisions about it.

import { decide } from "./decisions.js";
import { $, element, markCurrent, onClick, renderItems, setText, showMessage } from "./dom.js";
import { colourOf } from "./painting.js";
import { onLook, player, seek } from "./player.js";
import { choose, chosen, isExcluded, neighbours, onChange, place, store, trackKey } from "./store.js";
import { briefly, describe, describeBox, stateOf, verdictOf } from "./wording.js";

let seen = null; // The track as it was when the user chose it or last moved through it.

/** Returns whether the track was tracked again under the user's eyes, who may then still think of its old masks. */
const isRenewed = (track) => seen.has_masks && track.has_masks && seen.key !== track.key;
const showsMasks = (track) => player.masks?.ids.includes(track.id) && player.masks.hash === (store.listing.masks[track.episode] ?? player.masks.hash);

function whyNotAccept(track) {
  if (place.view === "grid") return "Open the episode to accept its track.";
  if (track.state === "accepted") return "This track is accepted already.";
  if (track.state === "pending") return "Track again first, and look at the new masks.";
  if (!track.has_masks) return "This track has no masks to accept.";
  if (!showsMasks(track)) return "The masks of this track are not ready yet.";
  return isRenewed(track) ? "This track has new masks. Look at them first." : null;
}

export function accept() {
  const objection = whyNotAccept(chosen());
  if (objection) showMessage(objection);
  else decide("accept", "Accepted the track", { masks: player.masks.hash });
}

export const withdraw = () => chosen().state === "accepted" && decide("doubt", "Withdrew the acceptance");
export const goToFault = () => seek(chosen().frame);
export const chooseObject = (n) => choose(neighbours()[n], { frame: place.frame });

export function toggleExcluded() {
  const track = chosen();
  if (isExcluded(track)) decide("include", `Included episode ${track.episode}`);
  else decide("exclude", `Excluded episode ${track.episode}`);
}

export function toggleAbsent() {
  const track = chosen();
  const [action, words] = track.is_absent ? ["present", "in"] : ["absent", "not in"];
  decide(action, `Marked ${track.phrase} as ${words} episode ${track.episode}`);
}

const erase = ({ frame, box }) => decide("erase", `Removed the box in frame ${frame}`, { frame, box });

export function eraseShownBox() {
  const box = place.view !== "grid" && chosen().boxes.find(({ frame }) => frame === player.frame);
  if (box) erase(box);
  else showMessage("This object has no box in this frame.");
}

const legendRows = {
  key: trackKey,
  create: () => element("li", element("button", element("i"), element("span"), element("small"))),
  update({ firstChild: button }, track) {
    [String(track.place + 1), track.phrase, briefly(track)].forEach((text, n) => setText(button.children[n], text));
    button.style.setProperty("--colour", colourOf(track));
    button.dataset.state = stateOf(track);
    button.onclick = () => chooseObject(track.place);
  },
};

const boxRows = {
  key: (box) => String(box.frame),
  create: () => element("li", element("button"), element("button", "Remove")),
  update({ children: [name, remove] }, box) {
    setText(name, describeBox(box));
    name.className = box.applied ? "" : "pending";
    name.onclick = () => seek(box.frame);
    remove.ariaLabel = `Remove the box in frame ${box.frame}`;
    onClick(remove, () => erase(box));
  },
};

function renderFaults(track) {
  const reasons = track.state === "pending" ? [] : track.reasons;
  const isStale = player.masks && !player.masks.ids.length;
  setText($("verdict"), isStale ? "This episode has new masks, which are shown once tracking has finished." : verdictOf(track));
  $("bad-frame").hidden = !["flagged", "good", "accepted"].includes(track.state);
  setText($("bad-frame"), track.state === "flagged" ? `Go to frame ${track.frame}, where it goes wrong` : `Go to its worst frame, ${track.frame}`);
  $("reasons").replaceChildren(...reasons.flatMap((reason) => [element("dt", reason), element("dd", store.listing.reasons[reason] ?? "")]));
}

function render() {
  const track = chosen();
  if (!seen?.has_masks || trackKey(seen) !== trackKey(track)) seen = track;
  setText($("title"), `${track.phrase}, episode ${track.episode}: ${describe(track)}`);
  setText($("instruction"), player.masks?.instruction ?? "…");
  renderItems($("legend"), neighbours(), legendRows);
  markCurrent($("legend"), trackKey(track), false); // In a narrow window, scrolling here would hide the video.
  renderFaults(track);
  renderItems($("boxes"), track.boxes, boxRows);
  const byExample = store.listing.by_example ? " One box also finds it in the other episodes." : "";
  setText($("drawing-help"), `Drag a box around ${track.phrase} in any frame, then track again.${byExample}`);
  $("renewed").hidden = !isRenewed(track);
  $("accept").ariaDisabled = Boolean(whyNotAccept(track));
  $("withdraw").hidden = track.state !== "accepted";
  setText($("absent"), track.is_absent ? "It is in this episode" : "Not in this episode");
  setText($("exclude"), isExcluded(track) ? "Include episode" : "Exclude episode");
}

onClick($("accept"), accept);
onClick($("withdraw"), withdraw);
onClick($("absent"), toggleAbsent);
onClick($("exclude"), toggleExcluded);
$("bad-frame").onclick = goToFault;
onChange(render);
onLook(() => {
  if (!showsMasks(chosen()) || seen.key === chosen().key) return;
  seen = chosen();
  render();
});
