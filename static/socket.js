const RETRY_MS = 1000;

/** Keep a WebSocket of JSON frames open, across server restarts. Returns a function that sends. */
export function connect(path, { onOpen, onFrame, onClose }) {
  const url = new URL(path, document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  let socket;

  function open() {
    socket = new WebSocket(url);
    socket.onopen = () => onOpen?.();
    socket.onmessage = (event) => onFrame(JSON.parse(event.data));
    socket.onclose = () => {
      onClose();
      setTimeout(open, RETRY_MS);
    };
  }

  open();
  return (frame) => socket.send(JSON.stringify(frame));
}
