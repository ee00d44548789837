// Arithmetic on boundaries: each shard's exclusive end layer.

export const endsOf = ({ shards }) => shards.map((shard) => shard.end);

export const same = (a, b) => String(a) === String(b);

export const usedBytes = (shard) => shard.weight_bytes + shard.state_bytes + shard.scratch_bytes;

/** A device may hold several shards, and then its name alone does not tell them apart. */
export function names({ shards }) {
  const isShared = (device) => shards.filter((shard) => shard.device === device).length > 1;
  return shards.map(({ device }, index) => (isShared(device) ? `${device} #${index}` : device));
}

/** A boundary pushes its neighbours along, so it can always go to either end. */
export function withBoundary(ends, index, wanted) {
  const at = Math.max(0, Math.min(wanted, ends.at(-1)));
  return ends.map((end, i) => (i === index ? at : i < index ? Math.min(end, at) : Math.max(end, at)));
}

/** The nearest shards that have layers share this one's. Failing any, a neighbour takes them. */
export function emptied(ends, index) {
  const [start, end] = [ends[index - 1] ?? 0, ends[index]];
  const [hasBefore, hasAfter] = [start > 0, end < ends.at(-1)];
  let cut = Math.round((start + end) / 2);
  if (hasBefore !== hasAfter) cut = hasBefore ? end : start;
  else if (!hasBefore) return index ? ends.with(index - 1, end) : ends.with(0, 0);
  return ends.map((each) => (each === start || each === end ? cut : each));
}
