// The system prompt and sampling fields. An empty field leaves the choice to the server.

import { byId } from "./dom.js";

const panel = byId("chat-settings");
const toggle = byId("chat-settings-toggle");
const fields = [...panel.querySelectorAll("[name]")];

/** The filled-in settings as they were typed, by name. */
export function typedSettings() {
  const filled = fields.filter((field) => field.value.trim());
  return Object.fromEntries(filled.map((field) => [field.name, field.value]));
}

/** A message's sampling fields. A non-number is sent as is, for the server to refuse. */
export function requestFields() {
  const { system, ...typed } = typedSettings();
  const read = (text) => {
    const number = Number(text.replace(/,(?!\d{3}\s*$)|(?<=^\s*0),/, ".")); // "0,7", but not "1,000"
    return Number.isFinite(number) ? number : text;
  };
  return Object.fromEntries(Object.entries(typed).map(([name, text]) => [name, read(text)]));
}

const markChanged = () => toggle.classList.toggle("changed", Object.keys(typedSettings()).length > 0);

function fill(settings) {
  for (const field of fields) field.value = settings[field.name] ?? "";
  markChanged();
}

async function showDefaults(api) {
  const { params } = (await api("GET", "props")).default_generation_settings;
  for (const field of fields) field.placeholder = params[field.name] ?? field.placeholder;
}

export function mountSettings(saved, api, onChange) {
  function show(open) {
    panel.hidden = !open;
    toggle.setAttribute("aria-expanded", open);
    if (open) showDefaults(api).catch(() => {}); // the placeholders then just say "default"
  }

  fill(saved);
  toggle.addEventListener("click", () => show(panel.hidden));
  panel.addEventListener("keydown", ({ key, isComposing }) => {
    if (key !== "Escape" || isComposing) return;
    show(false);
    toggle.focus();
  });
  panel.addEventListener("input", () => {
    markChanged();
    onChange();
  });
  byId("chat-defaults").addEventListener("click", () => {
    fill({ system: typedSettings().system });
    onChange();
  });
}
