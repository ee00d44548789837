// What the browser keeps of the chat. Each tab has its own copy, in sessionStorage, so tabs never
// overwrite each other; a new tab starts from the copy that was saved last, in localStorage.
// The format's version is in the key, so a later format lies beside this one and is left alone.

const KEY = "layershift.chat.1";
const STORES = ["sessionStorage", "localStorage"]; // by name: a browser may refuse even to show them
const ROLES = ["user", "assistant", "notice", "error"];
const DELAY_MS = 500;

const isText = (value) => typeof value === "string";
const isEntry = (entry) =>
  ROLES.includes(entry?.role) &&
  isText(entry.text) &&
  [entry.reasoning, entry.facts].every((part) => part === undefined || isText(part));

function succeeds(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

/** Return the valid parts of `stored`, and whether all of it was valid. */
function parse(stored) {
  let value;
  succeeds(() => (value = JSON.parse(stored)));
  const settings = Object.entries(value?.settings ?? {}).filter(([, text]) => isText(text));
  const chat = {
    entries: Array.isArray(value?.entries) ? value.entries.filter(isEntry) : [],
    draft: isText(value?.draft) ? value.draft : "",
    settings: Object.fromEntries(settings),
  };
  return { chat, whole: chat.entries.length === value?.entries?.length && chat.draft === value.draft };
}

/** Load `{entries, draft, settings}`. `warn(text)` is called if the saved chat is damaged. */
export function load(warn) {
  let found = null;
  for (const store of STORES) {
    let stored = null;
    succeeds(() => (stored = window[store].getItem(KEY)));
    if (stored === null) continue;
    const { chat, whole } = parse(stored);
    if (whole) return found ?? chat;
    const kept = succeeds(() => localStorage.setItem(`${KEY}.damaged`, stored));
    const where = kept ? ` The original is in this browser's local storage, as ${KEY}.damaged.` : "";
    warn(`The saved chat was damaged, so some of it may be missing.${where}`);
    if (chat.entries.length || chat.draft) found ??= chat;
  }
  return found ?? parse("{}").chat;
}

/** Returns a function to call on each change. `onSaved(ok)` is told whether a reload is safe. */
export function keepSaved(current, onSaved) {
  let timer = null;
  let unsaved = false;

  function save() {
    clearTimeout(timer);
    timer = null;
    if (!unsaved) return;
    const text = JSON.stringify(current());
    const [own, shared] = STORES.map((store) => succeeds(() => window[store].setItem(KEY, text)));
    if (shared && !own) succeeds(() => sessionStorage.removeItem(KEY)); // it would hide the newer
    unsaved = !(own || shared);
    onSaved(!unsaved);
  }

  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save);
  addEventListener("beforeunload", (event) => {
    save();
    if (unsaved) event.preventDefault();
  });
  return () => {
    unsaved = true;
    timer ??= setTimeout(save, DELAY_MS);
  };
}
