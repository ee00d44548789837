// The chat's entries. The view follows new text unless the reader has scrolled up.

import { byId, stamp } from "./dom.js";

const transcript = byId("transcript");
const NEAR_END_PX = 48;

let following = true;
let scrollPending = false;
let lastTop = 0;

transcript.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
});

// Once a frame at most: measuring the page for every token would make it lay out each time.
function follow() {
  if (scrollPending) return;
  scrollPending = true;
  requestAnimationFrame(() => {
    scrollPending = false;
    if (following) transcript.scrollTop = transcript.scrollHeight;
  });
}

/** `kind` is user, assistant, notice or error. */
export function addEntry(kind, text = "") {
  const element = stamp("entry");
  const node = element.querySelector(".text").appendChild(document.createTextNode(text));
  element.classList.add(kind);
  if (kind === "assistant") element.setAttribute("aria-busy", "true");
  if (kind === "user") following = true;
  transcript.append(element);
  follow();
  return {
    text: () => node.data,
    append(more) {
      node.appendData(more);
      follow();
    },
    finish(footnote) {
      element.removeAttribute("aria-busy");
      element.querySelector(".footnote").textContent = footnote;
      follow();
    },
  };
}

export function clearEntries() {
  for (const entry of transcript.querySelectorAll(".entry")) entry.remove();
}
