// The key that this tab has signed in with, and the dialog that asks for it.

import { byId, setText } from "./dom.js";

const STORED = "layershift.key";
const dialog = byId("sign-in");
const button = byId("key-button");
const listeners = [];

let current = "";
try {
  current = sessionStorage.getItem(STORED) ?? "";
} catch {} // storage may be forbidden

function set(value) {
  current = value;
  try {
    sessionStorage.setItem(STORED, value);
  } catch {}
  drawButton();
  for (const listener of listeners) listener(value);
}

function drawButton() {
  if (current) button.hidden = false;
  setText(button, current ? "Sign out" : "Sign in");
}

export const key = {
  get: () => current,
  onChange: (listener) => listeners.push(listener),
  /** Show that a key would help, without interrupting. */
  offer: () => (button.hidden = false),
  ask(message) {
    key.offer();
    setText(byId("sign-in-reason"), message);
    if (!dialog.open) dialog.showModal();
  },
};

button.addEventListener("click", () => (current ? set("") : key.ask("Enter the API key or the admin key.")));
byId("sign-in-later").addEventListener("click", () => dialog.close());
dialog.addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  event.target.reset();
  dialog.close();
  set(typed);
});
drawButton();
