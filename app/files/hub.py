"""A repository on the Hugging Face hub. Its files go to the cache that other programs share."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, scan_cache_dir
from huggingface_hub.utils.tqdm import tqdm

from ..core.errors import LayershiftError, ModelError
from ..core.progress import Progress
from .atomic import write_failure
from .reference import Remote
from .source import digest

LISTING_TIMEOUT = 15  # seconds


class UnreachableError(ModelError):
    """The hub gave no answer, so a cached copy is worth a try."""


class Repository:
    """The files of one commit, so that a push during a download cannot mix two versions."""

    def __init__(self, remote: Remote, commit: str, sizes: dict[str, int]) -> None:
        self.name = remote.repo
        self.title = remote.repo.partition("/")[2]
        self.files = sorted(sizes)
        self.version = digest(f"{commit} {self.files}")  # a cached copy may lack some files
        self._remote, self._commit, self._sizes = remote, commit, sizes
        self._cache = Path(constants.HF_HUB_CACHE)
        self._folder = self._cache / f"models--{self.name.replace('/', '--')}/snapshots/{commit}"

    @classmethod
    def open(cls, remote: Remote) -> Repository:
        with _explained(remote):
            info = HfApi(endpoint=_endpoint()).model_info(
                remote.repo, revision=remote.revision, files_metadata=True, timeout=LISTING_TIMEOUT
            )
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        return cls(remote, str(info.sha), sizes)

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        missing = [name for name in names if not (self._folder / name).exists()]
        with _explained(self._remote):
            if missing:
                self._check_space(sum(self._sizes[name] for name in missing))
            for name in missing:
                hf_hub_download(
                    self.name,
                    name,
                    revision=self._commit,
                    cache_dir=self._cache,
                    endpoint=_endpoint(),
                    tqdm_class=_reporter(f"Downloading {name}", self._sizes[name], progress),
                )
        return self._folder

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
    return Repository(remote, best.commit_hash, dict.fromkeys(names, 0))


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def _reporter(task: str, size: int, progress: Progress) -> type[Any]:
    """The hub's client reports only to a tqdm class; this one draws nothing."""

    class Reporter(tqdm):
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)  # type: ignore[no-untyped-call]
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(task, int(self.n), size or int(self.total or 0))

        def update_transfer(self, n: int) -> None:
            """Having this keeps a Xet download from opening a second bar for the same file."""

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            """Xet calls this on a bar that has `update_transfer`."""

    return Reporter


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
