// Drafting a layout, asking the server what it would do, and moving there.

import { api } from "./api.js";
import { byId, report, setText } from "./dom.js";
import { bytes, duration, gain, grouped, plural, speed } from "./format.js";
import { drawHandles, watchHandles } from "./handles.js";
import { endsOf, isLost, same } from "./layout.js";
import { drawShares, drawStrip } from "./strip.js";

const DRY_RUN_MS = 120;
const HINT = "Drag a boundary to move layers. Replies carry on meanwhile.";
const ONE_SHARD = "One shard holds every layer. To move layers, name several with --device.";

let status = null;
let width = 0;
let draft = null; // boundaries that the user is trying
let verdict = null; // the latest dry run: `ends`, `baseline`, and `foreseen` or `refusal`
let asked = null; // the boundaries that this page is moving to
let arrived = null; // the server's answer to that move, until the status catches up
let previous = null; // what Undo returns to, while the layout is at that `version`
let failure = "";
let isJudging = false;

const dryRun = (boundaries) => api("POST", "admin/resize", { boundaries, dry_run: true });
const isJudged = () => same(verdict?.ends, draft);

/** Dry-run the newest draft layout, one request at a time. */
async function judge() {
  if (isJudging) return;
  isJudging = true;
  while (draft && !isJudged()) {
    const ends = draft;
    try {
      const baseline = verdict?.baseline ?? (await dryRun(endsOf(status))).predicted_tokens_per_second;
      verdict = { ends, baseline, foreseen: await dryRun(ends) };
    } catch (error) {
      verdict = { ends, baseline: verdict?.baseline, refusal: error.message };
    }
    draw();
    await new Promise((resolve) => setTimeout(resolve, DRY_RUN_MS));
  }
  isJudging = false;
}

function setDraft(ends) {
  if (asked || status.move.under_way) return;
  if (!draft) verdict = null;
  draft = ends && !same(ends, endsOf(status)) ? ends : null;
  failure = "";
  draw();
  judge();
}

/** Move to these boundaries. Throws if the server refuses. */
export async function moveTo(boundaries) {
  const { version } = status;
  const ends = endsOf(status);
  [asked, failure] = [boundaries, ""];
  draw();
  try {
    arrived = await api("POST", "admin/resize", { boundaries, expected_version: version });
    previous = { ends, version: arrived.version };
    draft = null;
  } finally {
    asked = null;
    show(status);
  }
}

async function attempt(boundaries, isUndo) {
  try {
    await moveTo(boundaries);
    if (isUndo) previous = null;
  } catch (error) {
    failure = error.message;
  }
  draw();
}

function describe(underWay) {
  if (underWay?.is_copying) return [`Copying the replies’ state: ${bytes(underWay.copied_bytes)} so far…`];
  if (underWay) return [`Loading layers: ${underWay.loaded_layers} of ${underWay.layers}…`];
  if (asked) return ["Moving…"];
  if (failure) return [failure, "bad"];
  if (draft && !verdict) return ["Measuring the devices…"];
  if (draft && verdict.refusal) return [verdict.refusal, "bad"];
  if (draft) {
    const predicted = verdict.foreseen.predicted_tokens_per_second;
    const note = status.balancer.enabled ? " Applying turns the balancer off." : "";
    const longest = verdict.foreseen.max_sequence_tokens;
    const limit = longest === status.max_sequence_tokens ? "" : ` Sequences may then have ${grouped(longest)} tokens.`;
    return [`Fits. Predicted: ${speed(predicted)} tokens/s (${gain(predicted / verdict.baseline)}).${limit}${note}`, "plain"];
  }
  const moved = status.move.latest;
  if (!moved) return [status.shards.length > 1 ? HINT : ONE_SHARD];
  const what = `${plural(moved.moved_layers, "layer")} (${bytes(moved.moved_bytes)})`;
  return [`Moved ${what} in ${duration(moved.total_ms)}. Replies paused for ${duration(moved.pause_ms)}.`, "good"];
}

function draw() {
  if (!status) return;
  const underWay = status.move.under_way;
  const isMoving = Boolean(asked || underWay);
  const ends = underWay?.boundaries ?? asked ?? draft ?? endsOf(status);
  drawStrip(status, ends, width);
  drawHandles(status, ends, width);
  drawShares(status, ends, width, draft && verdict?.foreseen);
  report(byId("resize-outcome"), ...describe(underWay));
  const bar = byId("move-progress");
  bar.hidden = !isMoving;
  if (underWay) bar.value = underWay.loaded_layers / (underWay.layers + 1); // the copy is the last part
  else bar.removeAttribute("value");
  byId("resize-actions").hidden = ends.length === 1;
  byId("apply").disabled = isMoving || !draft || (isJudged() && Boolean(verdict.refusal));
  byId("undo").disabled = isMoving || !(draft || previous?.version === status.version);
}

function show(latest) {
  if (latest.kinds !== status?.kinds) draft = previous = arrived = null; // a new connection
  else if (!same(latest.shards.map(isLost), status.shards.map(isLost))) draft = previous = null;
  if (arrived?.version > latest.version) {
    const { version, shards } = arrived;
    latest = { ...latest, version, shards, move: { under_way: null, latest: arrived } };
  }
  const hasMoved = latest.version !== status?.version;
  status = latest;
  const { running, waiting } = status.sequences;
  const pool = `KV pool: ${grouped(status.pool.used_tokens)} of ${grouped(status.context)} tokens`;
  setText(byId("layout-facts"), `${status.layers} on ${plural(status.shards.length, "shard")} · ${running} running · ${waiting} waiting · ${pool}`);
  if (hasMoved) {
    [verdict, failure] = [null, ""];
    if (same(draft, endsOf(status))) draft = null;
    judge();
  }
  draw();
}

export function mount({ subscribe }) {
  const apply = () => byId("apply").disabled || attempt(draft);
  watchHandles({ onChange: setDraft, onApply: apply, onDiscard: () => setDraft(null) });
  byId("apply").addEventListener("click", apply);
  byId("undo").addEventListener("click", () => (draft ? setDraft(null) : attempt(previous.ends, true)));
  new ResizeObserver(([{ contentRect }]) => {
    width = contentRect.width;
    requestAnimationFrame(draw);
  }).observe(byId("strip"));
  subscribe(show);
}
