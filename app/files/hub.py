"""A repository on the Hugging Face hub. Its files go to the cache that other programs share."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    scan_cache_dir,
)
from huggingface_hub.utils.tqdm import tqdm

from ..core.errors import LayershiftError, ModelError
from ..core.progress import Progress
from .atomic import ABANDONED_AFTER, write_failure
from .download import HubFile
from .preview import Preview, holds_weights
from .reference import Remote
from .source import digest

LISTING_TIMEOUT = 15  # seconds


class UnreachableError(ModelError):
    """The hub gave no answer, so a cached copy is worth a try."""


class Repository:
    """The files of one commit, so that a push during a download cannot mix two versions."""

    has_weights = True

    def __init__(self, remote: Remote, commit: str, hashes: Mapping[str, str | None]) -> None:
        """`hashes` has every file, in the hub's order, with its SHA-256 if that is known."""
        self.name = remote.repo
        self.title = remote.repo.partition("/")[2]
        self.files = list(hashes)
        self.version = digest(f"{commit} {sorted(hashes)}")  # a cached copy may lack some files
        self._remote, self._commit, self._hashes = remote, commit, hashes
        self._cache = Path(constants.HF_HUB_CACHE)
        own = self._cache / f"models--{self.name.replace('/', '--')}"
        self._blobs, self._folder = own / "blobs", own / "snapshots" / commit

    @classmethod
    def open(cls, remote: Remote) -> Repository:
        with _explained(remote):
            info = HfApi(endpoint=_endpoint()).model_info(
                remote.repo, revision=remote.revision, files_metadata=True, timeout=LISTING_TIMEOUT
            )
        hashes = {f.rfilename: f.lfs.sha256 if f.lfs else None for f in info.siblings or []}
        return cls(remote, str(info.sha), hashes)

    def has(self, names: Sequence[str]) -> bool:
        """Whether these files are in the cache."""
        return all((self._folder / name).exists() for name in names)

    def preview(self, folder: Path) -> Preview:
        return Preview(self, folder)

    @contextmanager
    def reading(self, name: str) -> Iterator[HubFile]:
        with _explained(self._remote):
            yield self._find(name)

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        missing = [name for name in names if not self.has([name])]
        with _explained(self._remote):
            large = {name: self._find(name) for name in missing if holds_weights(name)}
            if large:
                self._remove_outdated_downloads(keep=[file.blob.name for file in large.values()])
                self._check_space(sum(file.missing_bytes for file in large.values()))
            for name in missing:
                if file := large.get(name):
                    file.download(partial(progress, f"Downloading {name}"))
                hf_hub_download(  # for a large file, this only links the snapshot to the blob
                    self.name,
                    name,
                    revision=self._commit,
                    cache_dir=self._cache,
                    endpoint=_endpoint(),
                    tqdm_class=_SilentBar,
                )
        return self._folder

    def _find(self, name: str) -> HubFile:
        url = hf_hub_url(self.name, name, revision=self._commit, endpoint=_endpoint())
        found = get_hf_file_metadata(url, timeout=LISTING_TIMEOUT, endpoint=_endpoint())
        if found.size is None or not re.fullmatch(r"[\w-]+", found.etag or ""):  # it names a file
            raise ModelError(f"The hub gave no size or ETag for {name}. Check HF_ENDPOINT.")
        blob = self._blobs / str(found.etag)
        return HubFile(f"{self.name}/{name}", url, found.size, blob, self._hashes[name])

    def _remove_outdated_downloads(self, keep: Sequence[str]) -> None:
        """Delete what was abandoned of files that the repository no longer has."""
        wanted = {*keep, *self._hashes.values()}
        for path in self._blobs.glob("*.incomplete"):
            with suppress(OSError):
                is_abandoned = time.time() - path.stat().st_mtime > ABANDONED_AFTER
                if is_abandoned and path.stem not in wanted:
                    path.unlink()

    def _check_space(self, needed: int) -> None:
        self._cache.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(self._cache).free) < needed:
            raise ModelError(
                f"Cannot download {self.name}: the disk is full ({needed >> 20:,} MiB needed, "
                f"{free >> 20:,} MiB free in {self._cache}). Free space or set HF_HOME."
            )


def cached_repository(remote: Remote) -> Repository | None:
    """What this or another program has downloaded of a repository, for use without a network."""
    try:
        repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except (errors.CacheNotFound, OSError):
        return None
    copies = [
        copy
        for repo in repos
        if (repo.repo_type, repo.repo_id) == ("model", remote.repo)
        for copy in repo.revisions
        # We download by commit, which leaves no branch's name behind.
        if remote.revision in (*copy.refs, copy.commit_hash) or remote.revision == "main"
    ]
    if not copies:
        return None
    best = max(copies, key=lambda copy: (remote.revision in copy.refs, copy.last_modified))
    names = [file.file_path.relative_to(best.snapshot_path).as_posix() for file in best.files]
    return Repository(remote, best.commit_hash, dict.fromkeys(sorted(names)))


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


class _SilentBar(tqdm):
    """The client draws a bar for each file unless it is given a class that draws none."""

    def __init__(self, **_: Any) -> None:
        super().__init__(disable=True)  # type: ignore[no-untyped-call]


@contextmanager
def _explained(remote: Remote) -> Iterator[None]:
    """Turns the client's many-line errors into one line each."""
    repo = remote.repo
    try:
        yield
    except LayershiftError:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated. Accept the terms on its page, then set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repo} is neither a path here nor a repository on the hub. "
            "Check the name; for a private one, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repo} has no revision {remote.revision}. Check the address.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429 or status >= 500:
            raise UnreachableError(f"The hub answered {status} for {repo}. Try later.") from error
        raise ModelError(
            f"The hub answered {status} for {repo}. Check the name and HF_TOKEN."
        ) from error
    except Exception as error:
        # Network errors come from whichever HTTP library the client's version uses, or from Xet.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise write_failure(Path(constants.HF_HUB_CACHE), error) from error
        reason = error.__cause__ or error
        cause = (str(reason).strip() or type(reason).__name__).splitlines()[0]
        raise UnreachableError(
            f"Cannot reach the hub for {repo} ({cause:.120}). "
            "Check the network, or pass a local .gguf file."
        ) from error
