// The dialog in which an object is added, renamed or removed, in one episode or in all.

import { decide } from "./decisions.js";
import { $, setText } from "./dom.js";
import { choose, chosen, neighbours, place } from "./store.js";

const VERBS = { add: ["Add", "Added"], rename: ["Rename", "Renamed"], remove: ["Remove", "Removed"] };
let editing; // The action, and the track that was chosen when the dialog opened.

/** Offers only "all episodes" for a gripper, because the robot is the same in every episode. */
function limitScope() {
  $("object-here").disabled = $("object-robot").checked;
  if ($("object-robot").checked) $("object-everywhere").checked = true;
}

export function editObject(action) {
  const track = chosen();
  editing = { action, track };
  setText($("object-title"), action === "add" ? "Add an object" : `${VERBS[action][0]} ${track.phrase}`);
  setText($("object-save"), VERBS[action][0]);
  setText($("object-error"), "");
  $("object-name-row").hidden = action === "remove";
  $("object-role-row").hidden = action !== "add";
  $("object-name").value = action === "add" ? "" : track.phrase;
  $("object-robot").checked = action !== "add" && track.role === "robot";
  $("object-everywhere").checked = true;
  limitScope();
  $("object-dialog").showModal();
  $("object-name").select();
}

async function save() {
  const { action, track } = editing;
  const phrase = $("object-name").value;
  const everywhere = $("object-everywhere").checked;
  const before = neighbours().map(({ id }) => id);
  const what = action === "rename" ? `${track.phrase} to ${phrase}` : phrase;
  const summary = `${VERBS[action][1]} ${what} in ${everywhere ? "all episodes" : `episode ${track.episode}`}`;
  await decide(action, summary, { phrase, everywhere, role: $("object-robot").checked ? "robot" : "object" }, track);
  $("object-dialog").close();
  choose(neighbours().find(({ id }) => !before.includes(id)), { frame: place.frame });
}

$("object-form").onsubmit = async (event) => {
  event.preventDefault();
  if (event.target.ariaBusy) return;
  event.target.ariaBusy = true;
  await save().catch((error) => setText($("object-error"), error.message));
  event.target.ariaBusy = null;
};
$("object-robot").onchange = limitScope;
$("object-cancel").onclick = () => $("object-dialog").close();
for (const action of Object.keys(VERBS)) $(action).onclick = () => editObject(action);
