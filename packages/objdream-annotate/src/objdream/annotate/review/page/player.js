// Loads the chosen episode, and shows one frame of it with its masks. The video plays only when the user asks.

import { $, setText, showMessage } from "./dom.js";
import { paint } from "./painting.js";
import { chosen, fetchJson, go, neighbours, onChange, place, remember, request, store } from "./store.js";

const VIDEO_DELAY_MS = 300; // Encoding a video takes seconds, so none is requested for an episode that is only passed.
const video = $("video");
const still = $("still");

export const player = {
  masks: null, // The chosen episode's masks, or null while they load.
  frame: null, // The frame on the screen, or null if there is none yet. A seek changes it only when it has finished.
  dragged: null, // The box that the user is drawing.
};
let wanted = 0; // The frame that the user asked for.
let requested = null; // What the masks were last requested for.
let loading = new AbortController();
const frameListeners = [];

/** Calls `listener` whenever the user moves through the episode. */
export const onLook = (listener) => frameListeners.push(listener);
const lastFrame = () => player.masks.labelled.length - 1;
const hasVideo = () => !video.hidden;

function startFrame(track) {
  if (place.frame !== "") return Number(place.frame) || 0;
  return track.state === "flagged" ? track.frame : (track.boxes[0]?.frame ?? 0);
}

export function repaint() {
  const { masks, frame, dragged } = player;
  if (!masks || frame === null || place.view === "grid") return $("overlay").getContext("2d").reset();
  const track = chosen();
  paint($("overlay"), { masks, frame, dragged, tracks: neighbours(), chosen: track, style: place.masks });
  const isLabelled = masks.labelled[frame][masks.ids.indexOf(track.id)];
  setText($("position"), `frame ${frame}${isLabelled ? "" : ", no mask"}`);
}

function show(frame) {
  wanted = Math.max(0, Math.min(Math.round(frame), lastFrame()));
  $("frame").value = wanted;
  video.pause();
  if (video.src) video.currentTime = (wanted + 0.5) / player.masks.fps;
  const address = `${player.masks.episode}/${wanted}.jpg`;
  if (!hasVideo() && still.getAttribute("src") !== address) still.src = address;
}

export function seek(frame) {
  if (!player.masks || player.dragged) return;
  show(frame);
  remember({ frame: wanted });
  frameListeners.forEach((listener) => listener());
}

export const step = (frames) => seek(wanted + frames);
export const stepSeconds = (seconds) => player.masks && step(seconds * player.masks.fps);

export function togglePlay() {
  if (player.dragged) return;
  if (!hasVideo()) return showMessage("The video is still loading.");
  if (!video.paused) return seek(player.frame);
  video.play().catch(() => {}); // This fails only if the user has since paused or chosen another episode.
  frameListeners.forEach((listener) => listener());
}

function clear() {
  loading.abort();
  loading = new AbortController();
  URL.revokeObjectURL(video.src);
  for (const picture of [video, still]) {
    picture.hidden = true;
    picture.removeAttribute("src");
  }
  video.load();
  Object.assign(player, { masks: null, frame: null, dragged: null });
  setText($("position"), "loading…");
}

async function loadVideo(episode, signal) {
  await new Promise((resolve) => setTimeout(resolve, VIDEO_DELAY_MS));
  const file = await (await request(`${episode}.mp4`, { signal })).blob();
  signal.throwIfAborted();
  video.src = URL.createObjectURL(file);
  show(wanted);
}

async function load(episode, version) {
  if (player.masks?.episode !== episode) clear();
  const masks = await fetchJson(`${episode}.json`, { signal: loading.signal });
  if (version !== requested) return;
  const isSameVideo = player.masks?.video === masks.video;
  if (!isSameVideo) clear();
  player.masks = masks;
  $("stage").style.setProperty("--aspect", masks.size[1] / masks.size[0]);
  $("frame").max = lastFrame();
  go({});
  if (!isSameVideo) await loadVideo(episode, loading.signal);
}

let shownPlace = null;

function render() {
  $("mask-style").value = place.masks;
  if (place.view === "grid") return video.pause();
  const track = chosen();
  const version = [track.episode, store.listing.masks[track.episode], store.listing.finished].join();
  if (version !== requested) {
    requested = version;
    load(track.episode, version);
  }
  if (player.masks) {
    const now = [player.masks.video, track.episode, track.id].join();
    const hasMoved = video.paused && place.frame !== String(wanted);
    if (now !== shownPlace || hasMoved || !still.src) {
      show(startFrame(track));
      remember({ frame: wanted });
    }
    shownPlace = now;
  }
  repaint();
}

still.onload = () => {
  if (hasVideo()) return;
  still.hidden = false;
  player.frame = Number(still.src.match(/(\d+)\.jpg$/)[1]);
  repaint();
};
video.onseeked = () => {
  if (!player.masks || !video.paused || video.seeking) return;
  video.hidden = false;
  player.frame = wanted;
  repaint();
};
video.onplay = video.onpause = video.onemptied = () => setText($("play"), video.paused ? "Play" : "Pause");
video.requestVideoFrameCallback(function follow(_, { mediaTime }) {
  video.requestVideoFrameCallback(follow);
  if (video.paused || !player.masks) return;
  wanted = Math.min(Math.round(mediaTime * player.masks.fps), lastFrame());
  player.frame = wanted;
  $("frame").value = wanted;
  repaint();
});

$("play").onclick = togglePlay;
$("frame").oninput = ({ target }) => seek(Number(target.value));
$("mask-style").onchange = ({ target }) => go({ masks: target.value });
new ResizeObserver(repaint).observe($("stage"));
onChange(render);
