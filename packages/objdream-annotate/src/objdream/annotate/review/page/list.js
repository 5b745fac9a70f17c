// The list of tracks, with its summary and filters.

import { $, element, markCurrent, renderItems, setText } from "./dom.js";
import { choose, chosen, filtered, go, isExcluded, matches, onChange, place, store, trackKey } from "./store.js";
import { count, describe, scoreOf, stateOf } from "./wording.js";

const PAGE = 100; // The list grows by this many tracks at a time.
let shown = PAGE;

const rows = {
  key: trackKey,
  create: () => element("li", element("button", element("b"), element("span"), element("small"))),
  update({ firstChild: button }, track) {
    const texts = [scoreOf(track), track.phrase, `episode ${track.episode}: ${describe(track)}`];
    texts.forEach((text, n) => setText(button.children[n], text));
    button.dataset.state = stateOf(track);
    button.onclick = () => choose(track);
  },
};

function renderSummary() {
  const used = store.listing.tracks.filter((track) => !isExcluded(track));
  const number = (state) => used.filter((track) => track.state === state).length;
  const parts = { flagged: "flagged", "no box": "without a box", pending: "waiting to be tracked", unchecked: "not checked" };
  const counts = Object.entries(parts).filter(([state]) => state === "flagged" || number(state));
  setText($("summary"), `${count(used.length, "track")}: ${counts.map(([state, words]) => `${number(state)} ${words}`).join(", ")}.`);
}

function renderFilters() {
  const objects = new Map(store.listing.tracks.toReversed().map((track) => [track.id, track.phrase]));
  const options = [...objects].sort((a, b) => a[1].localeCompare(b[1]));
  renderItems($("filter-object"), place.view === "grid" ? options : [["", "All objects"], ...options], {
    key: ([id]) => id,
    create: () => element("option"),
    update: (option, [id, phrase]) => {
      option.value = id;
      setText(option, phrase);
    },
  });
  $("filter-object").value = place.view === "grid" ? place.object : place.only;
  $("filter-state").value = place.state;
  $("filter-episode").value = place.number;
}

function render() {
  const tracks = filtered();
  shown = Math.max(shown, tracks.indexOf(chosen()) + 1);
  renderSummary();
  renderFilters();
  renderItems($("tracks"), tracks.slice(0, shown), rows);
  markCurrent($("tracks"), trackKey(chosen()));
  $("more").hidden = shown >= tracks.length;
  $("no-tracks").hidden = tracks.length > 0;
  const notes = [...new Set([...store.listing.faults.map((fault) => `Left out: ${fault}`), ...(store.run.notes ?? [])])];
  renderItems($("notes"), notes, { key: String, create: (note) => element("li", note), update() {} });
}

function filter(changes) {
  shown = PAGE;
  go(changes);
  if (!matches(chosen())) choose(filtered()[0]);
}

$("filter-state").onchange = ({ target }) => filter({ state: target.value });
$("filter-episode").oninput = ({ target }) => filter({ number: target.value });
$("filter-object").onchange = ({ target: { value } }) => {
  if (place.view === "grid") choose(store.listing.tracks.find((track) => track.id === value), { only: place.only && value });
  filter(place.view === "grid" ? {} : { only: value });
};
$("more").onclick = () => {
  shown += PAGE;
  go({});
};
onChange(render);
