// The resize control: a slider for each boundary, and the same boundaries as text.
// The server judges a layout, so whatever is typed goes to it, and its refusal is shown.

import { byId, fitChildren, paint, stamp } from "./dom.js";
import { bytes, milliseconds, plural } from "./format.js";
import { drawStrip } from "./strip.js";

const form = byId("resize");
const field = byId("boundaries");
const sliders = byId("sliders");

let status = null;
let edited = false; // until then, the control follows the server's layout
let moving = false;

const presentEnds = () => status.shards.map((shard) => shard.end);

function typedEnds() {
  const items = field.value.split(/[\s,;/]+/).filter(Boolean);
  return items.map((item) => (/^-?\d+$/.test(item) ? Number(item) : item));
}

/** The typed boundaries if they can be drawn, or null. */
function draft() {
  const ends = typedEnds();
  if (ends.length === status.shards.length - 1) ends.push(status.layers);
  const rising = ends.every((end, index) => end >= (ends[index - 1] ?? 0));
  const whole = ends.length === status.shards.length && ends.at(-1) === status.layers;
  return rising && whole ? ends : null;
}

function makeSlider(index) {
  const slider = stamp("slider");
  paint(slider, index);
  slider.setAttribute("aria-label", `End layer of shard ${index}`);
  slider.addEventListener("input", () => {
    // A boundary pushes its neighbours along, so it can always be dragged to either end.
    const moved = slider.valueAsNumber;
    const pushed = (end, other) => (other < index ? Math.min(end, moved) : Math.max(end, moved));
    const ends = (draft() ?? presentEnds()).map(pushed).with(index, moved);
    field.value = ends.join(", ");
  });
  return slider;
}

function draw() {
  const present = presentEnds().join(", ");
  if (!edited && field.value !== present) field.value = present;
  const ends = draft() ?? presentEnds();
  fitChildren(sliders, ends.length - 1, makeSlider).forEach((slider, index) => {
    slider.max = status.layers;
    slider.value = ends[index];
  });
  drawStrip(status, ends);
}

function report(tone, text) {
  const outcome = byId("resize-outcome");
  outcome.textContent = text;
  outcome.dataset.tone = tone;
}

async function move() {
  const body = JSON.stringify({ boundaries: typedEnds(), expected_version: status.version });
  const response = await fetch("admin/resize", { method: "POST", body });
  const answer = await response.json();
  if (!response.ok) return report("bad", answer.error.message);
  const { moved_layers: layers, moved_bytes: size, total_ms: total, pause_ms: pause } = answer;
  const moved = `Moved ${plural(layers, "layer")} (${bytes(size)}) in ${milliseconds(total)}.`;
  report("good", layers ? `${moved} Replies paused for ${milliseconds(pause)}.` : "Already there.");
  edited = false;
  showLayout(answer);
}

form.addEventListener("input", () => {
  edited = field.value !== presentEnds().join(", ");
  draw();
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (moving) return;
  moving = true;
  report("", "Moving…");
  await move().catch(() => report("bad", "The server did not answer. The move may have happened."));
  moving = false;
});

export function showLayout(latest) {
  status = latest;
  form.hidden = status.shards.length === 1;
  byId("one-shard").hidden = status.shards.length > 1;
  draw();
}

export function enableResize(enabled) {
  form.querySelector("fieldset").disabled = !enabled;
}
