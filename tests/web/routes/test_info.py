import openai
import pytest


async def test_models(client):
    (model,) = (await client.models.list()).data
    assert (model.id, model.meta["n_vocab"]) == ("tiny", 512)
    assert await client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="tiny"):
        await client.models.retrieve("another")


async def test_props(server):
    _, props = await server.get("/props")
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert props["default_generation_settings"]["params"]["top_k"] == 40
    assert (props["bos_token"], props["eos_token"]) == ("<bos>", "<|im_end|>")
    assert props["model_path"].endswith("llama.gguf")
    assert props["chat_template"] == server.engine.prompts.template.source
    assert props["fallbacks"] == server.engine.properties()["fallbacks"]
