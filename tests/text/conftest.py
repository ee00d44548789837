import pytest

from layershift.text.chat import ChatTemplate
from layershift.text.tokenizer import Tokenizer
from tests.text.vocabularies import metadata_of


@pytest.fixture
async def make_chat():
    """Makes a `ChatTemplate` from a source and `metadata_of`'s arguments, and closes it after."""
    made = []

    def make(source=None, *, file=None, metadata=None, **vocabulary):
        metadata = metadata_of(**vocabulary) | (metadata or {})
        if source is not None:
            metadata["tokenizer.chat_template"] = source
        made.append(ChatTemplate(Tokenizer(metadata), metadata, file))
        return made[-1]

    yield make
    for chat in made:
        await chat.close()
