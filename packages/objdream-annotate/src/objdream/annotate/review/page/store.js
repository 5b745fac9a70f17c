// The page's copy of the run, and the user's place in it. The place is kept in the URL, so that a reload returns to it.

import { $, keepingFocus } from "./dom.js";

const DEFAULTS = { view: "episode", episode: "", object: "", frame: "", state: "", only: "", number: "", moment: "first", close: "", masks: "outlined" };
export const place = { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
export const store = {
  run: null, // The run's name, and the progress of any annotation.
  listing: null, // The tracks, most doubtful first.
};

const listeners = [];
export const onChange = (listener) => listeners.push(listener);

function notify() {
  if (!store.listing) return;
  if (!chosen()) chooseNearest();
  keepingFocus(() => listeners.forEach((listener) => listener()), () => $(place.view === "grid" ? "show-grid" : "stage"));
}

export async function request(name, options) {
  const response = await fetch(name, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("`objdream review` is no longer running, so nothing can be saved.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export const fetchJson = async (name, options) => (await request(name, options)).json();

let refreshing = Promise.resolve();

/** Fetches what has changed, whether by this tab, another tab or a command. Calls run in turn, so none is overtaken. */
export function refresh() {
  refreshing = refreshing.catch(() => {}).then(async () => {
    const run = await fetchJson("state");
    if (JSON.stringify(run) === JSON.stringify(store.run)) return;
    if (run.revision !== store.listing?.revision) store.listing = await fetchJson("tracks");
    store.run = run;
    notify();
  });
  return refreshing;
}

export function remember(changes) {
  for (const [name, value] of Object.entries(changes)) place[name] = String(value);
  const changed = Object.entries(place).filter(([name, value]) => value !== DEFAULTS[name]);
  history.replaceState(null, "", `#${new URLSearchParams(changed)}`);
}

export function go(changes) {
  remember(changes);
  notify();
}

export const trackKey = (track) => `${track.episode} ${track.id}`;
export const chosen = () => store.listing.tracks.find((track) => String(track.episode) === place.episode && track.id === place.object);
export const choose = (track, changes = {}) => track && go({ episode: track.episode, object: track.id, frame: "", ...changes });
export const isExcluded = (track) => store.listing.excluded.includes(track.episode);
export const needsAttention = (track) => ["flagged", "no box"].includes(track.state) && !isExcluded(track);

/** Returns the tracks of the chosen episode, in the order of its objects. */
export const neighbours = () => store.listing.tracks.filter((track) => String(track.episode) === place.episode).sort((a, b) => a.place - b.place);

function chooseNearest() {
  const [neighbour] = neighbours();
  const track = neighbour ?? store.listing.tracks[0];
  remember({ episode: track.episode, object: track.id, frame: neighbour ? place.frame : "" });
}

function hasState(track) {
  if (place.state === "attention") return needsAttention(track);
  if (place.state === "excluded") return isExcluded(track);
  return !place.state || track.state === place.state || track.boxes.some((box) => box.origin === place.state);
}

/** Returns whether the filters let a track through. The grid always shows a single object. */
export function matches(track) {
  const object = place.view === "grid" ? place.object : place.only;
  return hasState(track) && (!object || track.id === object) && (!place.number || String(track.episode) === place.number.trim());
}

export const filtered = () => store.listing.tracks.filter(matches);

/** Chooses the nearest track after the chosen one, or before it if `direction` is -1, for which `test` holds. */
export function move(direction, test = () => true) {
  const tracks = direction > 0 ? store.listing.tracks : store.listing.tracks.toReversed();
  const next = tracks.slice(tracks.indexOf(chosen()) + 1).find((track) => matches(track) && test(track));
  choose(next);
  return next;
}
