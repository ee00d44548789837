// The conversation. An entry is {role, text}; a reply also has `reasoning` and a line of `facts`.

import { mountSettings, requestFields, typedSettings } from "./chat-settings.js";
import { box, giveBack, setDraft } from "./composer.js";
import { byId, setText } from "./dom.js";
import { exchange } from "./exchange.js";
import { duration, percent, plural } from "./format.js";
import { keepSaved, load } from "./saved.js";
import { announce, drawEntries, drawGrowth, showLatest, shownText } from "./transcript.js";

const COMMAND = /^\/[a-z]+(\s|$)/i; // the server's rule for what is a command
const RESET = /^\/reset(\s|$)/i;
const ENDINGS = { cancelled: "Stopped", length: "Reached the length limit" };
const UNSAVED = "This browser's storage is full or switched off, so a reload would lose this chat.";

let entries = [];
let cleared = []; // what "New chat" took away, until the next message
let turn = null; // {reply, question or the reply that it `replaces`, stop}
let key;
let changed;

const unbroken = (text) => text.replaceAll(" ", "\u00a0");
const isEmpty = (reply) => !reply.text && !reply.reasoning;
const lastReply = () => entries.findLast((entry) => entry.role === "assistant");
const swapped = (old, ...fresh) => entries.flatMap((entry) => (entry === old ? fresh : [entry]));

/** The conversation as the API takes it. Questions with no reply between them become one. */
export function messages(among = entries) {
  const { system } = typedSettings();
  const list = system ? [{ role: "system", content: system }] : [];
  for (const entry of among) {
    const { role, text, reasoning } = entry;
    if (!["user", "assistant"].includes(role) || isEmpty(entry)) continue;
    if (list.at(-1)?.role === role) list.at(-1).content += `\n\n${text}`;
    else list.push({ role, content: text, ...(reasoning && { reasoning_content: reasoning }) });
  }
  return list;
}

function facts({ finish_reason: reason, usage, timings }) {
  if (!usage?.completion_tokens) return ENDINGS[reason] ?? "";
  const { predicted_per_second: speed, draft_n: drafted, draft_n_accepted: accepted } = timings;
  const parts = [
    ENDINGS[reason],
    plural(usage.completion_tokens, "token"),
    speed && `${speed.toFixed(1)} tokens/s`,
    `first after ${duration(timings.prompt_ms)}`,
    `${timings.cache_n} of ${usage.prompt_tokens} cached`,
    drafted && `${accepted} of ${drafted} drafts accepted (${percent(accepted / drafted)})`,
  ];
  return parts.filter(Boolean).map(unbroken).join(" · ");
}

function warn(text) {
  setText(byId("chat-warning"), text);
  byId("chat-warning").hidden = !text;
}

function canSend() {
  const text = box.value.trim();
  return text !== "" && (!turn || COMMAND.test(text));
}

function drawButtons() {
  if (!turn && document.activeElement === byId("stop")) box.focus();
  byId("send").disabled = !canSend();
  byId("send").hidden = Boolean(turn) && !canSend();
  byId("stop").hidden = !turn;
  byId("chat-undo").hidden = !cleared.length;
}

function draw() {
  drawEntries(entries, turn?.reply, turn ? null : lastReply());
  drawButtons();
}

function update(latest) {
  entries = latest;
  draw();
  changed();
}

function tell(role, text) {
  update([...entries, { role, text }]);
  announce(text);
}

function refuse({ message, code }) {
  const needsKey = code === 401 || code === 403;
  const text = needsKey ? message.replace(/ Send it in a header.*/, "") : message;
  tell("error", text);
  if (needsKey) key.ask(text);
}

function finish(frame) {
  const { reply, question, replaces } = turn;
  turn = null;
  if (frame.type === "done") reply.facts = facts(frame);
  if (isEmpty(reply) && replaces) {
    update(swapped(reply, replaces));
  } else if (isEmpty(reply) && frame.type === "error") {
    update(entries.filter((entry) => entry !== reply && entry !== question));
    giveBack(question.text);
  } else {
    update(entries);
    announce(`${shownText(reply)} ${ENDINGS[frame.finish_reason] ?? (frame.usage ? "" : reply.facts)}`);
  }
  if (frame.type === "error") refuse(frame);
}

/** Stream a reply to a new `question`, or in place of the one that it `replaces`. */
function answer({ question, replaces }) {
  const reply = { role: "assistant", text: "", reasoning: "", facts: "Interrupted" }; // until `done`
  const all = replaces ? swapped(replaces, reply) : [...entries, question, reply];
  const stop = exchange({ ...requestFields(), messages: messages(all) }, key, {
    onText({ type, text }) {
      reply[type === "token" ? "text" : "reasoning"] += text;
      drawGrowth(reply);
      changed();
    },
    onEnd: (frame) => turn?.reply === reply && finish(frame),
  });
  turn = { reply, question, replaces, stop };
  cleared = [];
  update(all.filter((entry) => entry.role !== "error"));
  showLatest();
}

function command(content) {
  exchange({ content }, key, {
    onEnd(frame) {
      if (frame.type === "notice") return tell("notice", `${content}\n${frame.text}`);
      if (frame.type === "lost") return tell("error", `The connection broke during ${content}.`);
      giveBack(content);
      refuse(frame);
    },
  });
  showLatest();
}

function newChat() {
  turn?.stop();
  turn = null;
  if (entries.length) cleared = entries;
  update([]);
}

function submit(event) {
  event.preventDefault();
  if (!canSend()) return;
  const text = box.value.replace(/^\s*\n/, "").trimEnd(); // pasted code keeps its first indent
  setDraft("");
  if (RESET.test(text.trim())) newChat();
  else if (COMMAND.test(text.trim())) command(text.trim());
  else answer({ question: { role: "user", text } });
}

/** A reply that is being regenerated is kept until the new one has begun. */
function toSave() {
  const kept = turn?.replaces && isEmpty(turn.reply) ? swapped(turn.reply, turn.replaces) : entries;
  return { entries: kept, draft: box.value, settings: typedSettings() };
}

export function mount(page) {
  key = page.key;
  const saved = load(warn);
  entries = saved.entries;
  box.value ||= saved.draft;
  changed = keepSaved(toSave, (ok) => {
    if (!ok || byId("chat-warning").textContent === UNSAVED) warn(ok ? "" : UNSAVED);
  });
  mountSettings(saved.settings, page.api, changed);
  draw();

  const onClick = (id, action) => byId(id).addEventListener("click", action);
  onClick("stop", () => turn?.stop());
  onClick("new-chat", () => {
    newChat();
    box.focus();
  });
  onClick("chat-undo", () => update(cleared.splice(0)));
  onClick("chat-starters", ({ target }) => {
    if (target.matches("button")) answer({ question: { role: "user", text: target.textContent } });
  });
  onClick("entries", ({ target }) => {
    if (!target.matches(".regenerate")) return;
    answer({ replaces: lastReply() });
    byId("stop").focus();
  });
  box.form.addEventListener("submit", submit);
  box.addEventListener("input", () => {
    drawButtons();
    changed();
  });
}
