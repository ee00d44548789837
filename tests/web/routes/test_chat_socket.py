import asyncio

from layershift.core.errors import EngineError
from layershift.web.routes.chat_socket import COMMANDS
from tests.support import until
from tests.web.harness import DEVICES, GREEDY, HELLO, read_reply, say


async def over_rest(server, messages):
    _, reply = await server.post("/v1/chat/completions", {"messages": messages, **GREEDY})
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


async def over_socket(chat, content=None, **fields):
    text, done = await say(chat, content, **GREEDY, **fields)
    return text, done["usage"]["prompt_tokens"]


def followed_by(reply, question):
    return [*HELLO, {"role": "assistant", "content": reply}, {"role": "user", "content": question}]


async def begin(chat):
    """The first text of a reply, which the gate then holds."""
    await chat.send_json({"type": "message", "content": "Hello", **GREEDY})
    return (await chat.receive_json())["text"]


async def test_the_connection_holds_the_conversation(server, chat):
    await chat.send_json({"type": "auth", "key": "not needed"})
    text, done = await say(chat, "Hello", **GREEDY)
    assert text == (await over_rest(server, HELLO))[0]
    assert (done["type"], done["finish_reason"]) == ("done", "length")
    assert done["usage"]["completion_tokens"] == done["timings"]["predicted_n"] == 24
    assert await over_socket(chat, "More") == await over_rest(server, followed_by(text, "More"))


async def test_reset_and_messages_replace_the_history(server, chat):
    fresh = await over_socket(chat, "Hello")
    assert (await say(chat, "/reset"))[1]["type"] == "notice"
    assert await over_socket(chat, "Hello") == fresh
    assert await over_socket(chat, messages=HELLO) == fresh
    *history, _ = messages = followed_by("Hi", "More")
    assert await over_socket(chat, "More", messages=history) == await over_rest(server, messages)


async def test_commands(server, chat):
    _, help = await say(chat, "/help")
    assert all(name in help["text"] for name in COMMANDS)
    assert f"{DEVICES[1]}: layers 3-5" in (await say(chat, " /Layers\n"))[1]["text"]
    for typed, ends in (("1 6", [1, 6]), ("2, 6", [2, 6]), ("6", [6, 6])):
        _, notice = await say(chat, f"/resize {typed}")
        assert (notice["type"], server.ends()) == ("notice", ends)
    assert "empty" in notice["text"]
    assert (await say(chat, "/etc/hosts is what?", **GREEDY))[1]["type"] == "done"


async def test_anything_wrong_is_an_error_that_changes_nothing(server, chat):
    for frame in ("{", "[]", "{}", '{"type": "dance"}', '{"type": ["message"]}'):
        await chat.send_str(frame)
        assert (await chat.receive_json())["code"] == 400
    await chat.send_bytes(b"\xff")
    assert (await chat.receive_json())["code"] == 400
    for content in (None, "", 7, "/dance", "/resize", "/resize a", "/resize 4 2", "z " * 5000):
        _, error = await say(chat, content)
        assert (error["type"], error["code"]) == ("error", 400)
    for fields in ({"top_p": 7}, {"messages": [{"content": "no role"}]}, {"tools": [{}]}):
        assert (await say(chat, "Hello", **fields))[1]["code"] == 400
    assert server.ends() == [3, 6]
    assert await over_socket(chat, "Hello") == await over_rest(server, HELLO)


async def test_commands_work_while_a_reply_streams(server, gate, chat):
    start = await begin(chat)
    early, notice = await say(chat, "/resize 1")
    assert (notice["command"], server.ends()) == ("/resize", [1, 6])
    assert "still streaming" in (await say(chat, "Another"))[1]["message"]
    gate.opened.set()
    rest, _ = await read_reply(chat)
    assert start + early + rest == (await over_rest(server, HELLO))[0]


async def test_cancel_keeps_what_was_said(server, gate, chat):
    start = await begin(chat)
    await chat.send_json({"type": "cancel"})
    rest, done = await read_reply(chat)
    assert (rest, done["finish_reason"]) == ("", "cancelled")
    assert 0 < done["usage"]["completion_tokens"] < 24
    assert gate.abandoned == 1
    gate.opened.set()
    assert await over_socket(chat, "More") == await over_rest(server, followed_by(start, "More"))


async def test_every_cancel_gets_one_done(server, gate, chat):
    await chat.send_json({"type": "cancel"})
    assert (await chat.receive_json())["finish_reason"] == "cancelled"
    await chat.send_json({"type": "message", "content": "Hello", **GREEDY})
    await chat.send_json({"type": "cancel"})
    assert (await read_reply(chat))[1]["finish_reason"] == "cancelled"
    assert (await say(chat, "/help"))[1]["type"] == "notice"
    await until(lambda: server.sequences() == 0)


async def test_cancel_does_not_wait_for_a_resize(server, gate, chat, monkeypatch):
    monkeypatch.setattr(server.engine, "resize", lambda _: asyncio.Event().wait())
    await begin(chat)
    await chat.send_json({"type": "message", "content": "/resize 1"})
    await chat.send_json({"type": "cancel"})
    assert (await read_reply(chat))[1]["finish_reason"] == "cancelled"


async def test_reset_ends_a_running_reply(gate, chat):
    await begin(chat)
    assert (await say(chat, "/reset"))[1]["finish_reason"] == "cancelled"
    assert (await chat.receive_json())["command"] == "/reset"


async def test_a_failed_reply_can_be_tried_again(server, gate, chat):
    await begin(chat)
    gate.failure = EngineError("The step failed.")
    gate.opened.set()
    assert (await read_reply(chat))[1]["message"] == "The step failed."
    gate.failure = None
    assert await over_socket(chat, "Hello") == await over_rest(server, HELLO)
