// Text from the server or the user reaches the page only as text nodes, never as HTML.

const SHARD_COLOURS = 8;

export const byId = (id) => document.getElementById(id);

/** A copy of the element in a <template>. */
export const stamp = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Set the text if it differs, so that a selection survives and a screen reader stays quiet. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Give `parent` exactly `count` children, keeping those that it has. */
export function fitChildren(parent, count, make) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(make(parent.children.length));
  return [...parent.children];
}

export const colourOf = (shard) => `--shard-${shard % SHARD_COLOURS}`;

export function paint(element, shard) {
  element.style.setProperty("--colour", `var(${colourOf(shard)})`);
}

/** Set the text of each `[data-field]` in `parent`. */
export function fill(parent, fields) {
  for (const [name, text] of Object.entries(fields)) {
    const element = parent.querySelector(`[data-field="${name}"]`);
    setText(element, text);
    element.classList.toggle("unknown", text === "unknown");
  }
}

/** `tone` is good, wait, bad, or empty for none. */
export function report(element, text, tone = "") {
  setText(element, text);
  element.dataset.tone = tone;
}
