// Names the run, starts and stops tracking, and shows the progress of any annotation of the run.

import { $, onClick, setText, showMessage } from "./dom.js";
import { onChange, refresh, request, store } from "./store.js";

async function send(name) {
  await request(name, { method: "POST" }).finally(refresh);
  showMessage("");
}

export const trackAgain = () => send("track");

/** Returns what the user should know about tracking, and whether that is a reason to track again. */
function situation() {
  const { progress, is_own, error } = store.run;
  const { finished, is_corrected, is_older, tracks, by_example } = store.listing;
  if (progress) {
    const amount = progress.total ? `: ${progress.done} of ${progress.total}` : "…";
    return [`${is_own ? "" : "Another command is annotating this run. "}${progress.title}${amount}`, false];
  }
  if (error) return [`Tracking did not finish: ${error}.`, true];
  if (!finished) return ["Tracking was interrupted. Track again to finish it.", true];
  if (is_corrected) return ["Your corrections are saved. Track again to apply them.", true];
  if (is_older) return ["An earlier version of ObjDream scored these tracks. Track again to score them anew.", true];
  if (tracks.every((track) => !track.boxes.length)) {
    return [`To begin, drag a box around each object in ${by_example ? "one episode" : "a few episodes"}, then press Track again.`, false];
  }
  return ["The masks are up to date with your corrections.", false];
}

function render() {
  const { run, command, progress, is_own } = store.run;
  const [text, isDue] = situation();
  document.title = `${run.split(/[\\/]/).at(-1)} – ObjDream review`;
  setText($("run"), run);
  setText($("command"), command);
  setText($("activity-text"), text);
  $("activity").classList.toggle("warning", isDue);
  $("track").classList.toggle("primary", isDue);
  $("track").ariaDisabled = Boolean(progress);
  $("stop").hidden = !is_own;
  $("progress").hidden = !progress;
  if (progress?.total) $("progress").value = progress.done / progress.total;
  else $("progress").removeAttribute("value");
}

onClick($("track"), trackAgain);
onClick($("stop"), () => send("stop"));
onChange(render);
