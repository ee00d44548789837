import { key } from "./key.js";

const RETRY_MS = 1000;
const POLICY_VIOLATION = 1008;

/**
 * Keep a WebSocket of JSON frames open, across server restarts. Returns a function that sends.
 * If the key is refused, `onClose` gets the error frame, and the next try waits for a new key.
 */
export function connect(path, { onOpen, onFrame, onClose }) {
  const url = new URL(path, document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  let socket, retry;

  function open() {
    let refusal = null;
    socket = new WebSocket(url);
    socket.onopen = () => {
      socket.send(JSON.stringify({ type: "auth", key: key.get() }));
      onOpen?.();
    };
    socket.onmessage = ({ data }) => {
      const frame = JSON.parse(data);
      refusal = frame.type === "error" ? frame : null;
      onFrame(frame);
    };
    socket.onclose = ({ code }) => {
      if (code !== POLICY_VIOLATION) refusal = null;
      if (!refusal) retry = setTimeout(open, RETRY_MS);
      onClose(refusal);
    };
  }

  key.onChange(() => {
    clearTimeout(retry);
    const wasOpen = socket.readyState === WebSocket.OPEN;
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    if (wasOpen) onClose(null);
    open();
  });
  open();
  return (frame) => socket.send(JSON.stringify(frame));
}
