// Draws the chat's entries. The view follows new text unless the reader has scrolled up.

import { byId, setText, stamp } from "./dom.js";
import { markdownIn, patchText } from "./markdown.js";

const NEAR_END_PX = 24;
const PAUSE_MS = 30;
const PAUSE_PER_WORK = 8; // a huge block is drawn less often, so drawing keeps to a ninth of a core
const COPIED_MS = 1500;

const scroller = byId("transcript");
const list = byId("entries");
const views = new Map(); // entry → {element, draw}

let following = true;
let lastTop = 0;
let pending = null;
let growing = null;
let earliest = 0;

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const left = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < lastTop) following = left < 2; // the end itself moves up when the text shrinks
  else if (left < NEAR_END_PX && scrollTop > lastTop) following = true;
  lastTop = scrollTop;
  byId("chat-latest").hidden = following;
}

function follow() {
  noteScroll(); // the reader's scroll event may not have come yet
  if (following) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

export function showLatest() {
  following = true;
  lastTop = 0;
  follow();
}

/** Announce text to screen readers, which hear nothing else of the transcript. */
export function announce(text) {
  byId("chat-news").replaceChildren(text);
}

async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Plain HTTP from another machine has no navigator.clipboard.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    if (!copied) return announce("The browser refused to copy. Select the text instead.");
  }
  announce("Copied");
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

function plainView(entry) {
  const element = stamp("chat-entry");
  element.classList.add(entry.role);
  element.querySelector(".text").textContent = entry.text;
  element.querySelector(".speaker").textContent = entry.role === "user" ? "You:" : "Server:";
  return { element, draw() {} };
}

function replyView(entry) {
  const element = stamp("chat-reply");
  const part = (selector) => element.querySelector(selector);
  const drawText = markdownIn(part(".text"));
  const thoughts = part(".thoughts").appendChild(new Text());
  let drawn = "";
  element.addEventListener("click", ({ target }) => {
    if (!target.matches(".copy")) return;
    copy(target, target.closest(".code")?.querySelector("code").textContent ?? entry.text);
  });
  function draw(streaming) {
    element.setAttribute("aria-busy", streaming);
    part(".reasoning").hidden = !entry.reasoning;
    setText(part("summary"), streaming && !entry.text ? "Thinking…" : "Reasoning");
    patchText(thoughts, entry.reasoning ?? "");
    if (drawn !== entry.text) drawText((drawn = entry.text));
    setText(part(".footnote"), streaming ? "" : (entry.facts ?? ""));
    part("footer .copy").hidden = !entry.text;
  }
  return { element, draw };
}

/** `streaming` is the entry that is still growing, if any; `last` may be regenerated. */
export function drawEntries(entries, streaming, last) {
  const wanted = new Set(entries);
  for (const [entry, { element }] of views) {
    if (wanted.has(entry)) continue;
    element.remove();
    views.delete(entry);
  }
  entries.forEach((entry, index) => {
    if (!views.has(entry)) {
      views.set(entry, (entry.role === "assistant" ? replyView : plainView)(entry));
      list.insertBefore(views.get(entry).element, list.children[index] ?? null);
    }
    const { element, draw } = views.get(entry);
    element.classList.toggle("last", entry === last);
    draw(entry === streaming);
  });
  byId("chat-welcome").hidden = entries.length > 0;
  follow();
}

/** Draw an entry's new text soon. */
export function drawGrowth(entry) {
  growing = entry;
  pending ??= setTimeout(() => {
    pending = null;
    const view = views.get(growing);
    if (view?.element.getAttribute("aria-busy") !== "true") return;
    const start = performance.now();
    view.draw(true);
    follow();
    const now = performance.now();
    earliest = now + Math.max(PAUSE_MS, PAUSE_PER_WORK * (now - start));
  }, earliest - performance.now());
}

/** A reply as it is shown, without Markdown's marks. */
export const shownText = (entry) => views.get(entry).element.querySelector(".text").innerText;

scroller.addEventListener("scroll", noteScroll);
new ResizeObserver(follow).observe(scroller);
byId("chat-latest").addEventListener("click", () => {
  showLatest();
  scroller.focus();
});
