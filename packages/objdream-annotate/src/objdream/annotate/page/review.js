const $ = (id) => document.getElementById(id);
const video = $("video");
const overlay = $("overlay");
const context = overlay.getContext("2d");
const CHOSEN = [255, 40, 160, 140]; // The RGBA colour of the chosen track's mask.
const OTHER = [40, 200, 255, 70]; // The RGBA colour of the other masks.
const PAGE = 200; // The list grows by this many tracks at a time.

let listing; // The server's list of tracks.
let masks; // The masks of the chosen track's episode, or null while they load.
let chosen = 0; // The index of the chosen track in the list.
let shown = PAGE; // The number of tracks that the list shows.
let frame = 0;
let dragged = null; // The corners of the box that the user is drawing.
const track = () => listing.tracks[chosen];

function showMessage(text, isError = false) {
  $("message").textContent = text;
  $("message").className = isError ? "error" : "";
}

async function request(name, options) {
  const response = await fetch(name, options).catch(() => {
    throw new Error("`objdream review` is no longer running, so nothing was saved.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}
addEventListener("unhandledrejection", (event) => showMessage(event.reason.message, true));

// Text is never inserted as HTML, because phrases and instructions come from the dataset.
function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function describe(entry) {
  const reasons = entry.reasons.join(", ") || "looks good";
  if (entry.excluded) return "episode excluded";
  if (entry.boxes.length) return `${reasons}; box drawn`;
  return entry.accepted ? `${reasons}; accepted` : reasons;
}

function renderList() {
  const { tracks, faults } = listing;
  const current = track();
  const flagged = tracks.filter((entry) => entry.flagged && !entry.excluded).length;
  $("summary").textContent = `${flagged} of ${tracks.length} are flagged. Training ignores them.`;
  shown = Math.max(shown, chosen + 1);
  $("tracks").replaceChildren(...tracks.slice(0, shown).map((entry, index) => {
    const item = element("li");
    const button = item.appendChild(element("button"));
    button.append(element("b", entry.score.toFixed(2)), element("span", entry.phrase), element("small", `episode ${entry.episode}: ${describe(entry)}`));
    button.classList.toggle("flagged", entry.flagged);
    button.classList.toggle("excluded", entry.excluded);
    button.ariaCurrent = index === chosen;
    button.onclick = () => choose(index);
    return item;
  }));
  $("more").hidden = shown >= tracks.length;
  $("faults").replaceChildren(...faults.map((fault) => element("li", fault)));
  $("title").textContent = `${current.phrase}, episode ${current.episode}: ${describe(current)}`;
  $("instruction").textContent = current.instruction;
  $("accept").textContent = current.accepted ? "Withdraw acceptance" : "Accept track";
  $("exclude").textContent = current.excluded ? "Include episode" : "Exclude episode";
  $("erase").hidden = !current.boxes.length;
}

async function choose(index) {
  chosen = Math.max(0, Math.min(index, listing.tracks.length - 1));
  const requested = chosen;
  const { episode } = track();
  masks = null;
  renderList();
  $("tracks").children[chosen].scrollIntoView({ block: "nearest" });
  showMessage("Loading…");
  const [loaded, videoFile] = await Promise.all([
    request(`${episode}.json`).then((reply) => reply.json()),
    request(`${episode}.mp4`).then((reply) => reply.blob()),
  ]);
  if (requested !== chosen) return;
  masks = loaded;
  [overlay.height, overlay.width] = masks.size;
  $("stage").style.setProperty("--aspect", overlay.width / overlay.height);
  $("frame").max = masks.labelled.length - 1;
  URL.revokeObjectURL(video.src);
  video.src = URL.createObjectURL(videoFile);
  seek(track().frame - Math.round(listing.fps)); // Playback starts one second before the worst frame.
  showMessage("");
  video.play().catch(() => {}); // This fails only if the user has since paused or chosen another track.
}

function seek(wanted) {
  frame = Math.max(0, Math.min(wanted, $("frame").max));
  video.currentTime = (frame + 0.5) / listing.fps;
}

function paint() {
  if (!masks) return;
  const { edges, offsets, phrases } = masks;
  const current = track();
  const picture = context.createImageData(overlay.width, overlay.height);
  const pixels = new Uint32Array(picture.data.buffer);
  for (let n = 0; $("masks").checked && n < phrases.length; n++) {
    const [colour] = new Uint32Array(Uint8Array.from(n === current.track ? CHOSEN : OTHER).buffer);
    const runs = edges.slice(offsets[frame * phrases.length + n], offsets[frame * phrases.length + n + 1]);
    for (let i = 0; i < runs.length; i += 2) pixels.fill(colour, runs[i], runs[i + 1]);
  }
  context.putImageData(picture, 0, 0);
  const box = dragged ? ordered(dragged) : current.boxes.find((drawn) => drawn.frame === frame)?.box;
  context.strokeStyle = "#ffe600";
  if (box) context.strokeRect(box[0], box[1], box[2] - box[0], box[3] - box[1]);
  $("frame").value = frame;
  $("position").value = `frame ${frame}${masks.labelled[frame][current.track] ? "" : ", not tracked"}`;
}

function follow(_, shownFrame) {
  if (shownFrame) frame = Math.min(Math.round(shownFrame.mediaTime * listing.fps), $("frame").max);
  paint();
  video.requestVideoFrameCallback(follow);
}

async function decide(action, details = {}) {
  const { episode, track: n } = track();
  const body = JSON.stringify({ action, episode, track: n, ...details });
  const reply = await (await request("tracks", { method: "POST", body })).json();
  const now = track();
  listing = reply;
  chosen = Math.max(0, listing.tracks.findIndex((entry) => entry.episode === now.episode && entry.track === now.track));
  renderList();
  paint();
  showMessage(action === "draw" ? `Saved the box in frame ${details.frame}. Run \`objdream annotate\` to track from it.` : "Saved.");
}

const ordered = ([x0, y0, x1, y1]) => [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];

function pixel(event) {
  const area = overlay.getBoundingClientRect();
  const within = (fraction, side) => Math.round(Math.max(0, Math.min(fraction, 1)) * side);
  return [within((event.clientX - area.left) / area.width, overlay.width), within((event.clientY - area.top) / area.height, overlay.height)];
}

overlay.onpointerdown = (event) => {
  if (!masks) return;
  video.pause();
  overlay.setPointerCapture(event.pointerId);
  dragged = [...pixel(event), ...pixel(event)];
};
overlay.onpointermove = (event) => {
  dragged?.splice(2, 2, ...pixel(event));
  if (dragged) paint();
};
overlay.onpointerup = () => {
  const box = dragged && ordered(dragged);
  dragged = null;
  if (box && box[2] - box[0] > 1 && box[3] - box[1] > 1) decide("draw", { frame, box });
};

function step(to) {
  video.pause();
  seek(to);
}
video.onplay = video.onpause = () => ($("play").textContent = video.paused ? "Play" : "Pause");
$("play").onclick = () => (video.paused ? video.play() : video.pause());
$("frame").oninput = () => step(Number($("frame").value));
$("masks").onchange = paint;
$("accept").onclick = () => decide(track().accepted ? "doubt" : "accept");
$("exclude").onclick = () => decide(track().excluded ? "include" : "exclude");
$("erase").onclick = () => decide("erase");
$("more").onclick = () => renderList((shown += PAGE));

const KEYS = {
  ArrowUp: () => choose(chosen - 1),
  ArrowDown: () => choose(chosen + 1),
  ArrowLeft: () => step(frame - 1),
  ArrowRight: () => step(frame + 1),
  " ": $("play").onclick,
  a: $("accept").onclick,
  x: $("exclude").onclick,
};
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
});

listing = await (await request("tracks")).json();
follow();
choose(0);
