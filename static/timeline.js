// The latest steps on each shard. Where a row is blank, its device was waiting.

import { byId, fill, fitChildren, paint, setText, stamp } from "./dom.js";
import { duration, percent } from "./format.js";
import { names } from "./layout.js";

let drawn;

function drawLane(lane, steps, whole) {
  const bars = fitChildren(lane.querySelector(".steps"), steps.length, () => document.createElement("i"));
  let busy = 0;
  steps.forEach(([start, length, isPrompt], index) => {
    bars[index].style.left = `${(100 * start) / whole}%`;
    bars[index].style.width = `${(100 * length) / whole}%`;
    bars[index].classList.toggle("prompt", isPrompt);
    busy += Math.min(start + length, whole) - Math.max(start, 0);
  });
  fill(lane, { idle: whole ? `${percent(Math.max(0, 1 - busy / whole))} idle` : "" });
}

function draw(status) {
  const { timeline, sequences } = status;
  const when = sequences.running ? "" : ", before the server fell idle";
  const facts = timeline ? `Steps across shards: the last ${duration(timeline.ms)}${when}` : "Steps across shards: none yet";
  setText(byId("timeline-facts"), facts);
  if (timeline && timeline === drawn) return;
  drawn = timeline;
  const labels = names(status);
  fitChildren(byId("lanes"), labels.length, () => stamp("lane")).forEach((lane, index) => {
    paint(lane, index);
    fill(lane, { device: labels[index] });
    drawLane(lane, timeline?.shards[index] ?? [], timeline?.ms);
  });
}

export const mount = ({ subscribe }) => subscribe(draw);
