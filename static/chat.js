// Chat over /ws/chat. The page sends the history with each message, so it outlives a connection.

import { byId } from "./dom.js";
import { plural } from "./format.js";
import { connect } from "./socket.js";
import { addEntry, clearEntries } from "./transcript.js";

const COMMAND = /^\/[a-z]+(\s|$)/i;
const ENDINGS = { cancelled: "Stopped", length: "Reached the length limit" };

const box = byId("message");

let history = [];
let turn = null; // the question being answered, and the entry of its reply
let connected = false;
let loaded = false;

function canSend() {
  const text = box.value.trim();
  return connected && loaded && text !== "" && (!turn || COMMAND.test(text));
}

function drawButtons() {
  byId("send").disabled = !canSend();
  byId("stop").hidden = !turn;
  byId("new-chat").disabled = !connected;
}

function endTurn(footnote) {
  if (!turn) return;
  const { question, reply } = turn;
  if (reply.text()) {
    history.push({ role: "user", content: question }, { role: "assistant", content: reply.text() });
  }
  reply.finish(footnote);
  turn = null;
  drawButtons();
}

const handlers = {
  token: ({ text }) => turn?.reply.append(text),
  done({ finish_reason: reason, usage, timings }) {
    const speed = timings.predicted_per_second;
    const tokens = plural(usage.completion_tokens, "token");
    const facts = [ENDINGS[reason], tokens, speed && `${speed.toFixed(1)} tokens/s`];
    endTurn(facts.filter(Boolean).join(" · "));
  },
  notice({ text, command }) {
    if (command !== "/reset") return addEntry("notice", text);
    history = [];
    clearEntries();
  },
  error({ message, command }) {
    if (!command) endTurn("");
    addEntry("error", message);
  },
};

const send = connect("ws/chat", {
  onOpen() {
    connected = true;
    drawButtons();
  },
  onFrame: (frame) => handlers[frame.type]?.(frame),
  onClose() {
    connected = false;
    endTurn("The connection was lost");
    drawButtons();
  },
});

function submit(event) {
  event.preventDefault();
  if (!canSend()) return;
  const content = box.value.trim();
  addEntry("user", content);
  if (COMMAND.test(content)) {
    send({ type: "message", content });
  } else {
    turn = { question: content, reply: addEntry("assistant") };
    send({ type: "message", content, messages: history });
  }
  box.value = "";
  drawButtons();
}

byId("composer").addEventListener("submit", submit);
byId("new-chat").addEventListener("click", () => send({ type: "message", content: "/reset" }));
byId("stop").addEventListener("click", () => {
  send({ type: "cancel" });
  box.focus();
});
box.addEventListener("input", drawButtons);
box.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submit(event);
});

export function enableChat(enabled) {
  loaded = enabled;
  drawButtons();
}
