"""Failures that are meant for the user: each message is one line with the cause and the remedy."""


class LayershiftError(Exception):
    """The base of every error that layershift raises on purpose."""


class ModelError(LayershiftError):
    """The model cannot be found, read, converted or run."""


class SettingError(LayershiftError):
    """A flag, or an argument of `Engine.open`, is wrong."""


class RequestError(LayershiftError):
    """A request is wrong, and would be wrong again."""


class LayoutError(RequestError):
    """Boundaries that describe no layout."""


class ConflictError(LayershiftError):
    """A sound request that the present state rules out: a stale version, or too little memory."""


class EngineError(LayershiftError):
    """A step or a move failed while it ran, or the engine is closed."""


class ShardLostError(EngineError):
    """A shard's node has died or gone silent, and its state has gone with it."""


class NotFoundError(RequestError):
    """A name that nothing has."""


class SnapshotError(LayershiftError):
    """A snapshot cannot be written or read."""


class ExpertStoreError(EngineError):
    """An expert could not be read."""
