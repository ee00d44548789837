// A cell for each layer, in the colour of its shard.

import { byId, fitChildren, paint } from "./dom.js";
import { layerRange } from "./format.js";

const strip = byId("strip");

function makeCell(layer) {
  const cell = document.createElement("div");
  cell.className = "layer";
  cell.appendChild(document.createElement("span")).textContent = layer;
  return cell;
}

/** With `draft` boundaries, the layers that would move are pale, in their new shard's colour. */
export function drawStrip({ layers, shards }, draft) {
  const ends = shards.map((shard) => shard.end);
  fitChildren(strip, layers, makeCell).forEach((cell, layer) => {
    const home = ends.findIndex((end) => layer < end);
    const target = (draft ?? ends).findIndex((end) => layer < end);
    paint(cell, target);
    cell.classList.toggle("moving", target !== home);
    cell.title = `Layer ${layer}, on ${shards[home].device}`;
  });
  const held = shards.map((shard) => `${shard.device}: ${layerRange(shard) || "none"}`);
  strip.setAttribute("aria-label", `Layers by shard. ${held.join("; ")}`);
  strip.hidden = false;
}
