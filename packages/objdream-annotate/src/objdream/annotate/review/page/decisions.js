// Sends the user's decisions to the server one at a time, and undoes the ones that this tab made.

import { $, onClick, showMessage } from "./dom.js";
import { chosen, fetchJson, go, onChange, place, refresh } from "./store.js";

const STORAGE = `undo ${location.pathname}`; // The tab's storage outlasts a reload.
const undoable = JSON.parse(sessionStorage.getItem(STORAGE)) ?? [];
let last = Promise.resolve();

/** Runs `send` after the earlier requests. The page is refreshed after a refusal too, since that may be the cause. */
function inTurn(send) {
  last = last.catch(() => {}).then(send).finally(async () => {
    sessionStorage.setItem(STORAGE, JSON.stringify(undoable));
    renderUndo();
    await refresh();
  });
  return last;
}

/** Saves a decision about `track`. `summary` says what was done, as in "Accepted the track". */
export async function decide(action, summary, details = {}, track = chosen()) {
  const body = JSON.stringify({ action, episode: track.episode, object_id: track.id, ...details });
  const where = { episode: track.episode, object: track.id, frame: details.frame ?? place.frame };
  await inTurn(async () => {
    const { undo } = await fetchJson("decide", { method: "POST", body });
    if (undo) undoable.push({ token: undo, summary, where });
  });
  showMessage(`${summary}.`);
}

export async function undo() {
  const undone = await inTurn(async () => {
    const entry = undoable.pop();
    if (entry) await fetchJson(`undo/${entry.token}`, { method: "POST" });
    return entry;
  });
  showMessage(undone ? `Undone: ${undone.summary}.` : "There is nothing to undo.");
  if (undone) go(undone.where);
}

function renderUndo() {
  $("undo").ariaDisabled = !undoable.length;
  $("undo").title = undoable.length ? `Z: ${undoable.at(-1).summary}` : "Z";
}

onClick($("undo"), undo);
onChange(renderUndo);
