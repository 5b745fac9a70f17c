// Paints masks, names and boxes on the canvas over the video. Masks are outlined, so objects keep their own colours.

const COLOURS = ["#ff5cc8", "#33d6ff", "#7dff4d", "#ffa62b", "#b794ff", "#ff6b6b", "#2ee6b8", "#ffffff"];

export const colourOf = (track) => COLOURS[track.place % COLOURS.length];

/** Returns the outline and the area of a run-length encoded mask as paths in pixels, and the mask's first pixel. */
function trace(runs, [height, width]) {
  const inside = new Uint8Array(height * width);
  const outline = new Path2D();
  const area = new Path2D();
  const line = (x0, y0, x1, y1) => {
    outline.moveTo(x0, y0);
    outline.lineTo(x1, y1);
  };
  for (let i = 0; i < runs.length; i += 2) inside.fill(1, runs[i], runs[i + 1]);
  for (let i = 0; i < runs.length; i += 2) {
    const end = runs[i + 1] ?? inside.length;
    for (let start = runs[i]; start < end; ) {
      const y = Math.floor(start / width);
      const x0 = start - y * width;
      const x1 = Math.min(end - y * width, width);
      area.rect(x0, y, x1 - x0, 1);
      line(x0, y, x0, y + 1);
      line(x1, y, x1, y + 1);
      for (let x = x0; x < x1; x++) {
        if (!inside[(y - 1) * width + x]) line(x, y, x + 1, y);
        if (!inside[(y + 1) * width + x]) line(x, y + 1, x + 1, y + 1);
      }
      start = (y + 1) * width;
    }
  }
  return { outline, area, top: [runs[0] % width, Math.floor(runs[0] / width)] };
}

/** Paints one frame. `tracks` are the episode's tracks, and `dragged` is the box being drawn for the `chosen` one. */
export function paint(canvas, { masks, frame, tracks, chosen, dragged, style }) {
  const [height, width] = masks.size;
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  const unit = width / canvas.clientWidth; // One CSS pixel, in pixels of the video.
  context.scale(canvas.width / width, canvas.height / height);
  context.lineCap = "round";
  context.lineJoin = "round";
  context.font = `600 ${13 * unit}px system-ui, sans-serif`;

  // A dark edge keeps a line visible on a background of its own colour.
  function stroke(path, colour, thickness) {
    for (const [strokeStyle, extra] of [["#000", 2], [colour, 0]]) {
      Object.assign(context, { strokeStyle, lineWidth: (thickness + extra) * unit }).stroke(path);
    }
  }

  function label(text, [x, y], colour) {
    const length = context.measureText(text).width;
    const at = [Math.max(0, Math.min(x - length / 2, width - length)), Math.max(Math.min(y, height) - 6 * unit, 14 * unit)];
    Object.assign(context, { strokeStyle: "#000", lineWidth: 3 * unit }).strokeText(text, ...at);
    Object.assign(context, { fillStyle: colour }).fillText(text, ...at);
  }

  const inOrder = [...tracks.filter((track) => track !== chosen), chosen];
  for (const track of style === "hidden" ? [] : inOrder) {
    const n = masks.ids.indexOf(track.id);
    const index = frame * masks.ids.length + n;
    const runs = n < 0 ? [] : masks.edges.slice(masks.offsets[index], masks.offsets[index + 1]);
    if (!runs.length) continue;
    const { outline, area, top } = trace(runs, masks.size);
    if (style === "filled") Object.assign(context, { fillStyle: `${colourOf(track)}80` }).fill(area);
    stroke(outline, colourOf(track), track === chosen ? 2.5 : 1);
    label(track.phrase, top, colourOf(track));
  }
  // Only the chosen track shows its applied box. A pending box has no mask to stand for it, so it is always shown.
  context.lineCap = "butt";
  for (const track of inOrder) {
    const isShown = (box) => box.frame === frame && (track === chosen || !box.applied);
    const { box, applied } = (track === chosen && dragged ? { box: dragged } : track.boxes.find(isShown)) ?? {};
    if (!box) continue;
    const [x0, y0, x1, y1] = box;
    const path = new Path2D();
    path.rect(x0, y0, x1 - x0, y1 - y0);
    context.setLineDash(applied ? [] : [7 * unit, 4 * unit]);
    stroke(path, colourOf(track), applied ? 1 : 2);
    context.setLineDash([]);
    if (!applied) label(track.phrase, [(x0 + x1) / 2, y1 + 20 * unit], colourOf(track));
  }
}
