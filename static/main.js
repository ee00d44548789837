// Follows /ws/status, and hands each status to the parts of the page.

import { drawCards } from "./cards.js";
import { enableChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { bytes, compact, plural } from "./format.js";
import { enableResize, showLayout } from "./resize.js";
import { connect } from "./socket.js";

let described = false; // a server that comes back may hold another model

function showState(state, problem = "") {
  document.body.dataset.state = state.toLowerCase();
  setText(byId("state"), state);
  setText(byId("problem"), problem);
  byId("problem").hidden = !problem;
  const loaded = state === "Serving" || state === "Failing";
  enableChat(loaded);
  enableResize(loaded);
}

async function describeModel() {
  const model = await (await fetch("props")).json();
  const facts = [
    model.architecture,
    `${compact(model.parameters)} parameters`,
    bytes(model.weight_bytes),
    `${model.max_sequence_tokens.toLocaleString("en")}-token context`,
    `${model.kernels} kernels`,
  ];
  setText(byId("model-name"), model.model_alias);
  setText(byId("model-facts"), facts.join(" · "));
  document.title = `${model.model_alias} · layershift`;
}

function showStatus(status) {
  if (!status.shards) return showState("Loading", status.problem);
  showState(status.problem ? "Failing" : "Serving", status.problem);
  const { running, waiting } = status.sequences;
  const sequences = `${plural(running, "sequence")} running, ${waiting} waiting`;
  setText(byId("layout-facts"), `${plural(status.layers, "layer")} · ${sequences}`);
  byId("no-layout").hidden = true;
  showLayout(status);
  drawCards(status);
  if (!described) {
    described = true;
    describeModel().catch(() => (described = false));
  }
}

connect("ws/status", {
  onFrame: showStatus,
  onClose() {
    described = false;
    showState("Disconnected", "The server does not answer, so these readings are old. Retrying…");
  },
});
