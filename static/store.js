// The latest status of a loaded engine, for whoever draws it.

const listeners = [];
let latest = null;

export function subscribe(listener) {
  listeners.push(listener);
  if (latest) listener(latest);
}

export function publish(status) {
  latest = status;
  for (const listener of listeners) {
    try {
      listener(status);
    } catch (error) {
      reportError(error); // one broken panel leaves the others working
    }
  }
}
