// A panel for each shard, with its memory, load and budget.

import { api } from "./api.js";
import { byId, fill, fitChildren, paint, report, stamp } from "./dom.js";
import { bytes, duration, layerRange, parseSize, percent, plural } from "./format.js";
import { emptied, isLost, names, usedBytes } from "./layout.js";
import { moveTo } from "./resize.js";

const CLEAR_LEAD = 1.1; // closer than this, the slowest shard would change with every reading

let status = null;

const memoryOf = ({ device }) => device.replace(/(^|\/)cpu:[^/]*$/, "$1cpu"); // a node's cores share its RAM
const sum = (shards, amount) => shards.reduce((total, shard) => total + amount(shard), 0);
const stepMs = ({ layer_ms: ms, start, end }) => (ms == null ? null : ms * (end - start));

function bottleneck(shards) {
  const [first, second] = shards.filter(stepMs).sort((a, b) => stepMs(b) - stepMs(a));
  return second && stepMs(first) > CLEAR_LEAD * stepMs(second) ? first : null;
}

/** The device's external memory use and load: its readings, less our own shards' share. */
function others(shard) {
  const sharing = status.shards.filter((other) => memoryOf(other) === memoryOf(shard));
  const twins = sharing.filter((other) => other.device === shard.device);
  const { memory_total: total, memory_free: free, utilization } = shard;
  return {
    memory: total == null || free == null ? null : Math.max(0, total - free - sum(sharing, usedBytes)),
    load: utilization == null ? null : Math.max(0, utilization - sum(twins, (twin) => twin.busy ?? 0)),
  };
}

function fields(shard, foreign) {
  const { temperature, power_watts: watts, power_limit_watts: limit, throttled } = shard;
  const count = shard.end - shard.start;
  return {
    name: shard.name ?? "Unknown device",
    node: shard.node ?? "",
    link: duration(shard.link_ms),
    problem: shard.problem ?? "",
    range: count ? `${count === 1 ? "Layer" : "Layers"} ${layerRange(shard)}` : "Empty",
    memory: `${bytes(usedBytes(shard))} of ${bytes(shard.budget_bytes)}`,
    weights: bytes(shard.weight_bytes - shard.expert_bytes),
    experts: bytes(shard.expert_bytes),
    state: bytes(shard.state_bytes),
    scratch: bytes(shard.scratch_bytes),
    foreign: bytes(foreign.memory),
    load: `${percent(shard.busy)} ours · ${percent(foreign.load)} others`,
    step: count ? duration(stepMs(shard)) : "–",
    temperature: temperature == null ? "unknown" : `${Math.round(temperature)} °C`,
    power: watts == null ? "unknown" : `${Math.round(watts)}${limit ? `/${Math.round(limit)}` : ""} W`,
    throttling: throttled ? throttled.join(", ") || "no" : "unknown",
  };
}

function bars(shard, foreign) {
  const budget = Math.max(shard.budget_bytes, usedBytes(shard), 1);
  return {
    weights: (shard.weight_bytes - shard.expert_bytes) / budget,
    experts: shard.expert_bytes / budget,
    state: shard.state_bytes / budget,
    scratch: shard.scratch_bytes / budget,
    busy: shard.busy ?? 0,
    others: foreign.load ?? 0,
  };
}

async function setBudget(index, field) {
  const size = parseSize(field.value);
  if (size === null) throw new Error("That is no size. Type one such as 8G, 1.5 GiB or 512m.");
  const answer = await api("PUT", `admin/shards/${index}/budget`, { bytes: size });
  field.value = "";
  return `Its budget is ${bytes(answer.shards[index].budget_bytes)}. Moved ${plural(answer.moved_layers, "layer")}.`;
}

function makeCard(index) {
  const card = stamp("card");
  const [form, outcome] = [card.querySelector("form"), card.querySelector(".outcome")];
  async function act(work) {
    report(outcome, "Working…");
    try {
      report(outcome, (await work()) ?? "", "good");
    } catch (error) {
      report(outcome, error.message, "bad");
    }
  }
  paint(card, index);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act(() => setBudget(index, form.elements.budget));
  });
  form.elements.empty.addEventListener("click", () => act(() => moveTo(emptied(status, index))));
  return card;
}

function draw(latest) {
  status = latest;
  const { shards } = status;
  const [labels, slowest] = [names(status), bottleneck(shards)];
  fitChildren(byId("cards"), shards.length, makeCard).forEach((card, index) => {
    const [shard, label] = [shards[index], labels[index]];
    const foreign = others(shard);
    fill(card, { ...fields(shard, foreign), device: label, bottleneck: shard === slowest ? "Bottleneck" : "" });
    for (const [name, share] of Object.entries(bars(shard, foreign))) {
      const bar = card.querySelector(`[data-bar="${name}"]`);
      bar.style.width = `${share * 100}%`;
      bar.classList.toggle("some", share > 0);
    }
    card.classList.toggle("throttled", shard.throttled?.length > 0);
    card.classList.toggle("lost", isLost(shard));
    for (const part of card.querySelectorAll("[data-if]")) {
      part.hidden = !{ experts: status.experts, node: shard.node, lost: isLost(shard) }[part.dataset.if];
    }
    const { budget, set, empty } = card.querySelector("form").elements;
    card.ariaLabel = label;
    budget.ariaLabel = `Memory budget of ${label}`;
    set.ariaLabel = `Set the budget of ${label}`;
    empty.ariaLabel = `Empty ${label}`;
    budget.disabled = set.disabled = isLost(shard);
    empty.hidden = shards.length === 1;
    empty.disabled = shard.end === shard.start || Boolean(status.move.under_way) || !emptied(status, index);
  });
}

export const mount = ({ subscribe }) => subscribe(draw);
