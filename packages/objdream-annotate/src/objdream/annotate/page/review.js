const $ = (id) => document.getElementById(id);
const video = $("video"), overlay = $("overlay"), context = overlay.getContext("2d");
const CHOSEN = [255, 40, 160, 140], OTHER = [40, 200, 255, 70], PAGE = 200;

let listing, masks, chosen = 0, shown = PAGE, frame = 0, dragged = null;
const track = () => listing.tracks[chosen];

function tell(text, isError = false) {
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
addEventListener("unhandledrejection", (event) => tell(event.reason.message, true));

// Text is only ever set as text: phrases and instructions come from the dataset.
function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function verdict(each) {
  const reasons = each.reasons.join(", ") || "looks good";
  if (each.excluded) return "episode excluded";
  if (each.boxes.length) return `${reasons}; box drawn`;
  return each.accepted ? `${reasons}; accepted` : reasons;
}

function list() {
  const { tracks, faults } = listing, current = track();
  const flagged = tracks.filter((each) => each.flagged && !each.excluded).length;
  $("summary").textContent = `${flagged} of ${tracks.length} are flagged, and not trained on.`;
  shown = Math.max(shown, chosen + 1);
  $("tracks").replaceChildren(...tracks.slice(0, shown).map((each, at) => {
    const item = element("li"), button = item.appendChild(element("button"));
    button.append(element("b", each.score.toFixed(2)), element("span", each.phrase), element("small", `episode ${each.episode}: ${verdict(each)}`));
    button.classList.toggle("flagged", each.flagged);
    button.classList.toggle("excluded", each.excluded);
    button.ariaCurrent = at === chosen;
    button.onclick = () => choose(at);
    return item;
  }));
  $("more").hidden = shown >= tracks.length;
  $("faults").replaceChildren(...faults.map((fault) => element("li", fault)));
  $("title").textContent = `${current.phrase}, episode ${current.episode}: ${verdict(current)}`;
  $("instruction").textContent = current.instruction;
  $("accept").textContent = current.accepted ? "Withdraw acceptance" : "Accept track";
  $("exclude").textContent = current.excluded ? "Include episode" : "Exclude episode";
  $("erase").hidden = !current.boxes.length;
}

async function choose(at) {
  chosen = Math.max(0, Math.min(at, listing.tracks.length - 1));
  const mine = chosen, { episode } = track();
  masks = null;
  list();
  $("tracks").children[chosen].scrollIntoView({ block: "nearest" });
  tell("Loading…");
  const [loaded, film] = await Promise.all([
    request(`${episode}.json`).then((reply) => reply.json()),
    request(`${episode}.mp4`).then((reply) => reply.blob()),
  ]);
  if (mine !== chosen) return;
  masks = loaded;
  [overlay.height, overlay.width] = masks.size;
  $("stage").style.setProperty("--aspect", overlay.width / overlay.height);
  $("frame").max = masks.labelled.length - 1;
  URL.revokeObjectURL(video.src);
  video.src = URL.createObjectURL(film);
  seek(track().frame - Math.round(listing.fps)); // a second before the worst moment
  tell("");
  video.play().catch(() => {}); // refused only when a later choice or a pause has overtaken it
}

function seek(wanted) {
  frame = Math.max(0, Math.min(wanted, $("frame").max));
  video.currentTime = (frame + 0.5) / listing.fps;
}

function paint() {
  if (!masks) return;
  const { edges, offsets, phrases } = masks, own = track();
  const picture = context.createImageData(overlay.width, overlay.height), pixels = new Uint32Array(picture.data.buffer);
  for (let n = 0; $("masks").checked && n < phrases.length; n++) {
    const [colour] = new Uint32Array(Uint8Array.from(n === own.track ? CHOSEN : OTHER).buffer);
    const runs = edges.slice(offsets[frame * phrases.length + n], offsets[frame * phrases.length + n + 1]);
    for (let at = 0; at < runs.length; at += 2) pixels.fill(colour, runs[at], runs[at + 1]);
  }
  context.putImageData(picture, 0, 0);
  const box = dragged ? ordered(dragged) : own.boxes.find((each) => each.frame === frame)?.box;
  context.strokeStyle = "#ffe600";
  if (box) context.strokeRect(box[0], box[1], box[2] - box[0], box[3] - box[1]);
  $("frame").value = frame;
  $("position").value = `frame ${frame}${masks.labelled[frame][own.track] ? "" : ", not tracked"}`;
}

function follow(_, shownFrame) {
  if (shownFrame) frame = Math.min(Math.round(shownFrame.mediaTime * listing.fps), $("frame").max);
  paint();
  video.requestVideoFrameCallback(follow);
}

async function decide(action, details = {}) {
  const { episode, track: n } = track();
  const body = JSON.stringify({ action, episode, track: n, ...details });
  const reply = await (await request("tracks", { method: "POST", body })).json(), now = track();
  listing = reply;
  chosen = Math.max(0, listing.tracks.findIndex((each) => each.episode === now.episode && each.track === now.track));
  list();
  paint();
  tell(action === "draw" ? `Saved the box in frame ${details.frame}. Run \`objdream annotate\` to track from it.` : "Saved.");
}

const ordered = ([x0, y0, x1, y1]) => [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];

function pixel(event) {
  const area = overlay.getBoundingClientRect(), within = (share, side) => Math.round(Math.max(0, Math.min(share, 1)) * side);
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
$("more").onclick = () => list((shown += PAGE));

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
