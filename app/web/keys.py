"""The keys, and what each one allows."""

import hashlib
import hmac
from collections.abc import Iterable
from contextvars import ContextVar
from enum import IntEnum

from aiohttp import web

from .clients import client_addresses, is_proxied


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

    def __init__(self, api: str | Iterable[str] | None = None, admin: str | None = None) -> None:
        api = [api] if isinstance(api, str) else api or ()
        self._known = dict.fromkeys(map(_digest, api), Rights.API if admin else Rights.ADMIN)
        api_keys = list(self._known)
        if admin:
            self._known[_digest(admin)] = Rights.ADMIN
        # A key that every client must have, or that none needs, does not tell clients apart.
        self._common = api_keys * (len(api_keys) == 1) if api_keys else list(self._known)
        self.anyone = Rights.NONE if api_keys else Rights.API if admin else Rights.ADMIN

    def grant(self, *keys: str) -> tuple[Rights, str]:
        """What these keys themselves allow, apart from what anyone may do, and whose they are."""
        matches = [
            (rights, "" if known in self._common else known.hex())
            for digest in map(_digest, keys)
            for known, rights in self._known.items()
            if hmac.compare_digest(digest, known)
        ]
        return max(matches, default=(Rights.NONE, ""))


class Caller:
    """Who is behind one request or socket, and what they may do."""

    def __init__(self, keys: Keys, request: web.Request, shares_cache: bool = False) -> None:
        self._keys, self._shares_cache = keys, shares_cache
        self._granted, self._owner = keys.grant(*sent_keys(request))
        self._addresses = client_addresses(request)
        # Without keys, being on this machine is what makes an admin. A proxy's clients are not.
        self._anyone = min(keys.anyone, Rights.API) if is_proxied(request) else keys.anyone

    def cache_salt(self, user: str, salt: str) -> str:
        """Only callers with the same result share KV. It is empty for the local caller."""
        who = () if self._shares_cache else (self._owner, self._addresses, user)
        return repr((*who, salt)) if any(who) or salt else ""

    def may(self, needed: Rights) -> bool:
        return max(self._granted, self._anyone) >= needed

    def require(self, needed: Rights, how: str) -> None:
        """`how` says where a key goes."""
        if self.may(needed):
            return
        if self._keys.anyone >= needed:
            raise web.HTTPForbidden(
                text="An admin call through a proxy needs a key. Start with --admin-key."
            )
        if self._granted:
            raise web.HTTPForbidden(text=f"This needs the admin key, not the API key. {how}")
        which = "admin" if self._keys.anyone else "API"
        raise _unauthorized(f"The {which} key is missing or wrong. {how}")

    def present(self, key: object) -> None:
        """Take the key of an `auth` frame. Rights only ever rise."""
        granted, owner = self._keys.grant(key) if isinstance(key, str) else (Rights.NONE, "")
        if key and not granted and self._keys.anyone < Rights.ADMIN:
            raise _unauthorized("That key is wrong. Ask whoever runs the server for it.")
        if not self._granted:  # so that a conversation keeps its cache when the rights rise
            self._owner = owner
        self._granted = max(self._granted, granted)


def _unauthorized(message: str) -> web.HTTPError:
    return web.HTTPUnauthorized(text=message, headers={"WWW-Authenticate": "Bearer"})


CALLER: ContextVar[Caller] = ContextVar("caller")
