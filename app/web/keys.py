"""The keys, and what each one allows."""

import hashlib
import hmac
from enum import IntEnum

from aiohttp import web


class Rights(IntEnum):
    NONE = 0
    API = 1
    ADMIN = 2


def _digest(key: str) -> bytes:
    """Of one length, so that no comparison's time tells a key's. A header may not be UTF-8."""
    return hashlib.sha256(key.strip().encode(errors="surrogatepass")).digest()


def sent_keys(request: web.Request) -> list[str]:
    """Both count: Anthropic's SDK may send a placeholder in one and the key in the other."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    found = token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")
    return [key for key in found if key]


class Keys:
    """It keeps only digests, so there is no key here to show by mistake."""

    def __init__(self, api: str | None = None, admin: str | None = None) -> None:
        self._known = [(_digest(admin), Rights.ADMIN)] if admin else []
        if api:
            self._known.append((_digest(api), Rights.API if admin else Rights.ADMIN))
        self.anyone = Rights.NONE if api else Rights.API if admin else Rights.ADMIN

    def grant(self, *keys: str) -> Rights:
        """What these keys themselves allow, apart from what anyone may do."""
        matches = [
            rights
            for digest in map(_digest, keys)
            for known, rights in self._known
            if hmac.compare_digest(digest, known)
        ]
        return max(matches, default=Rights.NONE)


class Caller:
    """The rights of one request or socket."""

    def __init__(self, keys: Keys, request: web.Request) -> None:
        self._keys = keys
        self._granted = keys.grant(*sent_keys(request))

    def may(self, needed: Rights) -> bool:
        return max(self._granted, self._keys.anyone) >= needed

    def require(self, needed: Rights, how: str) -> None:
        """`how` says where a key goes."""
        if self.may(needed):
            return
        if self._granted:
            raise web.HTTPForbidden(text=f"This needs the admin key, not the API key. {how}")
        which = "admin" if self._keys.anyone else "API"
        raise _unauthorized(f"The {which} key is missing or wrong. {how}")

    def present(self, key: object) -> None:
        """Take the key of an `auth` frame. Rights only ever rise."""
        granted = self._keys.grant(key) if isinstance(key, str) else Rights.NONE
        if key and not granted and self._keys.anyone < Rights.ADMIN:
            raise _unauthorized("That key is wrong. Ask whoever runs the server for it.")
        self._granted = max(self._granted, granted)


def _unauthorized(message: str) -> web.HTTPError:
    return web.HTTPUnauthorized(text=message, headers={"WWW-Authenticate": "Bearer"})


CALLER = web.RequestKey("caller", Caller)
