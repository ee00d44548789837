// The requests that the server is working on, and how much of each prompt it has read.

import { byId, fitChildren, setText, stamp } from "./dom.js";
import { grouped, percent } from "./format.js";

const STATES = {
  waiting: { label: "Waiting", tone: "", doing: () => "In the queue" },
  restoring: { label: "Restoring", tone: "wait", doing: () => "Loading a snapshot" },
  prefill: { label: "Prefill", tone: "wait", doing: (request) => `${percent(read(request))} of the prompt` },
  decode: { label: "Decode", tone: "good", doing: (request) => `${grouped(request.generated_tokens)} generated` },
};

const share = (tokens, request) => Math.min(tokens / (request.prompt_tokens || 1), 1);
const read = (request) => share(request.cached_tokens + request.computed_tokens, request);

function drawRequest(row, request) {
  const part = (selector) => row.querySelector(selector);
  const { label, tone, doing } = STATES[request.state];
  const { seconds, prompt_tokens: prompt, cached_tokens: cached } = request;
  const reused = share(cached, request);
  row.dataset.tone = tone;
  setText(part(".badge"), label);
  setText(part(".doing"), doing(request));
  setText(part(".age"), `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`);
  setText(part(".prompt"), `${grouped(prompt)} in the prompt, ${grouped(cached)} cached`);
  const meter = part(".meter");
  meter.setAttribute("aria-valuenow", Math.round(100 * read(request)));
  meter.children[0].style.width = `${100 * reused}%`;
  meter.children[1].style.width = `${100 * (read(request) - reused)}%`;
}

export function mount({ subscribe }) {
  subscribe(({ requests, sequences }) => {
    const { running, waiting } = sequences;
    const list = byId("requests");
    const unlisted = running + waiting > requests.length ? ` · ${requests.length} shown` : "";
    setText(byId("requests-count"), `${running} running · ${waiting} waiting${unlisted}`);
    byId("no-requests").hidden = requests.length > 0;
    list.hidden = !requests.length;
    const rows = fitChildren(list, requests.length, () => stamp("request"));
    rows.forEach((row, index) => drawRequest(row, requests[index]));
  });
}
