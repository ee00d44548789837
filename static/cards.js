// A card for each shard.

import { byId, fitChildren, paint, setText, stamp } from "./dom.js";
import { bytes, layerRange, milliseconds, percent, plural } from "./format.js";

function fields(shard, index) {
  const used = bytes(shard.weight_bytes + shard.state_bytes);
  return {
    device: shard.device,
    shard: `Shard ${index}`,
    count: shard.end > shard.start ? plural(shard.end - shard.start, "layer") : "Empty",
    range: layerRange(shard),
    memory: shard.budget_bytes ? `${used} of ${bytes(shard.budget_bytes)}` : used,
    weights: bytes(shard.weight_bytes),
    state: bytes(shard.state_bytes),
    utilization: percent(shard.utilization),
    busy: percent(shard.busy),
    layerTime: milliseconds(shard.layer_ms),
  };
}

function bars(shard) {
  const budget = shard.budget_bytes || Infinity;
  const busy = shard.busy ?? 0;
  return {
    weights: shard.weight_bytes / budget,
    state: shard.state_bytes / budget,
    busy,
    others: Math.max((shard.utilization ?? 0) - busy, 0),
  };
}

export function drawCards({ shards }) {
  fitChildren(byId("cards"), shards.length, () => stamp("card")).forEach((card, index) => {
    paint(card, index);
    for (const [name, text] of Object.entries(fields(shards[index], index))) {
      setText(card.querySelector(`[data-field="${name}"]`), text);
    }
    for (const [name, share] of Object.entries(bars(shards[index]))) {
      card.querySelector(`[data-bar="${name}"]`).style.width = `${share * 100}%`;
    }
  });
}
