// The grid, which shows one object in every episode so that a wrong mask stands out.

import { $, element, markCurrent, renderItems, setText } from "./dom.js";
import { choose, chosen, filtered, go, onChange, place, trackKey } from "./store.js";
import { count, describe, stateOf } from "./wording.js";

const PAGE = 200; // The grid grows by this many episodes at a time.
let shown = PAGE;

const frameOf = (track) => ({ worst: track.frame, last: "last" })[place.moment] ?? track.boxes[0]?.frame ?? 0;

const tiles = {
  key: trackKey,
  create: () => element("li", element("button", Object.assign(element("img"), { loading: "lazy", alt: "" }), element("span"), element("small"))),
  update({ firstChild: button }, track) {
    const [picture, name, state] = button.children;
    const frame = frameOf(track);
    // The server ignores `shows`, which changes the address whenever the picture would change.
    const shows = [track.key, track.boxes.find((box) => box.frame === frame)?.box];
    const address = `${track.episode}/${frame}.jpg?${new URLSearchParams({ object: track.id, close: place.close, shows })}`;
    if (picture.getAttribute("src") !== address) picture.src = address;
    setText(name, `Episode ${track.episode}`);
    setText(state, describe(track));
    button.dataset.state = stateOf(track);
    button.onclick = () => choose(track, { view: "episode", frame: frame === "last" ? "" : frame });
  },
};

function render() {
  const isGrid = place.view === "grid";
  $("grid-view").hidden = !isGrid;
  $("episode-view").hidden = isGrid;
  $("show-grid").ariaPressed = isGrid;
  $("show-episode").ariaPressed = !isGrid;
  if (!isGrid) return;
  const tracks = filtered();
  shown = Math.max(shown, tracks.indexOf(chosen()) + 1);
  setText($("grid-title"), `${chosen().phrase} in ${count(tracks.length, "episode")}, most doubtful first`);
  renderItems($("grid"), tracks.slice(0, shown), tiles);
  markCurrent($("grid"), trackKey(chosen()));
  $("grid-more").hidden = shown >= tracks.length;
  $("grid-moment").value = place.moment;
  $("grid-close").checked = Boolean(place.close);
}

export const toggleGrid = () => go({ view: place.view === "grid" ? "episode" : "grid" });

$("show-grid").onclick = () => go({ view: "grid" });
$("show-episode").onclick = () => go({ view: "episode" });
$("grid-moment").onchange = ({ target }) => go({ moment: target.value });
$("grid-close").onchange = ({ target }) => go({ close: target.checked ? "yes" : "" });
$("grid-more").onclick = () => {
  shown += PAGE;
  go({});
};
onChange(render);
