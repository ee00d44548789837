"""The HTTP and WebSocket server. It calls the engine, and never sees a tensor."""
