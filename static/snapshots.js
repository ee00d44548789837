// The snapshot tiers, what they hold, and pinned snapshots.

import { messages } from "./chat.js";
import { byId, fitChildren, report, setText, stamp } from "./dom.js";
import { bytes, grouped, plural } from "./format.js";

const REFRESH_MS = 1000;

const outcome = byId("pin-outcome");

let api;
let listedFor = null; // the list is not in the status, so it is fetched when the tiers change
let wantedFor = null;
let refreshing = false;
let fetches = 0;
let listed = [];
let doomed = null; // the pin whose Delete has been pressed once

function drawTiers(tiers) {
  for (const element of document.querySelectorAll("[data-tier]")) {
    const { snapshots, bytes: used, budget_bytes: budget } = tiers[element.dataset.tier];
    const limit = `of ${bytes(budget)}`.replaceAll(" ", "\u00a0"); // wraps as one
    setText(element.querySelector(".badge"), `${snapshots}`);
    setText(element.querySelector(".used"), budget ? `${bytes(used)} ${limit}` : "Off");
    element.querySelector("i").style.width = used ? `max(3px, ${(100 * used) / (budget || used)}%)` : 0;
  }
}

function made(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  const parts = isToday ? { timeStyle: "short", hourCycle: "h23" } : { month: "short", day: "numeric" };
  return date.toLocaleString("en", parts);
}

function drawList() {
  byId("no-snapshots").hidden = listed.length > 0;
  byId("snapshot-table").hidden = !listed.length;
  fitChildren(byId("snapshots"), listed.length, () => stamp("snapshot")).forEach((row, index) => {
    const { name, pinned, tier, tokens, bytes: size, created } = listed[index];
    const cells = [tier, grouped(tokens), bytes(size), made(created)];
    cells.forEach((text, column) => setText(row.cells[column + 1], text));
    setText(row.querySelector("bdi"), name ?? "automatic");
    row.classList.toggle("pinned", pinned);
    const button = row.querySelector("button");
    const action = pinned && name === doomed ? "Really delete" : "Delete";
    button.hidden = !pinned;
    button.classList.toggle("armed", action !== "Delete");
    button.setAttribute("aria-label", `${action} ${name}`);
    setText(button, action);
  });
}

async function fetchList() {
  const mine = ++fetches;
  const { snapshots } = await api("GET", "admin/snapshots");
  if (mine !== fetches) return;
  listed = snapshots;
  drawList();
}

async function refresh() {
  if (refreshing || wantedFor === listedFor) return;
  refreshing = true;
  listedFor = wantedFor;
  await fetchList().catch(() => (listedFor = wantedFor = null)); // the next status tries again
  setTimeout(() => {
    refreshing = false;
    refresh();
  }, REFRESH_MS);
}

async function attempt(action) {
  try {
    report(outcome, await action(), "good");
    await fetchList();
  } catch (error) {
    report(outcome, error.message, "bad");
  }
}

async function pin() {
  const field = byId("pin-name");
  const [name, conversation] = [field.value.trim(), messages()];
  if (!conversation.length) throw new Error("There is nothing to pin. Chat, or set a system prompt.");
  report(outcome, "Computing the chat…");
  const { tokens } = await api("POST", "admin/snapshots", { name, messages: conversation });
  if (field.value.trim() === name) field.value = "";
  return `Pinned ${plural(tokens, "token")} as “${name}”.`;
}

async function remove(name) {
  // In a path, a browser would resolve "." and "..". So the path has a blank, which names no pin.
  await api("DELETE", `admin/snapshots/%20?name=${encodeURIComponent(name)}`);
  return `Deleted “${name}”.`;
}

function arm(name) {
  doomed = name;
  drawList();
}

export function mount(page) {
  api = page.api;
  page.subscribe(({ snapshots: tiers, sequences }) => {
    drawTiers(tiers);
    // Running sequences count among the device's bytes, but are not in the list.
    const device = [tiers.device.snapshots, sequences.running || tiers.device.bytes];
    wantedFor = JSON.stringify([device, tiers.memory, tiers.disk]);
    refresh();
  });
  byId("pin").addEventListener("submit", async (event) => {
    event.preventDefault();
    const button = event.target.querySelector("button");
    button.disabled = true;
    await attempt(pin);
    button.disabled = false;
  });
  byId("snapshots").addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    const { name } = listed[target.closest("tr").sectionRowIndex];
    if (name !== doomed) return arm(name);
    arm(null);
    target.closest(".snapshot-list").focus(); // the button is about to go
    attempt(() => remove(name));
  });
  byId("snapshots").addEventListener("focusout", () => arm(null));
}
