"""Fetches a Hugging Face repository's files by name, all at one commit.

Nothing here needs the repository's listing, which many mirrors do not serve and an offline cache
does not hold. huggingface_hub is slow to import, so import this only to use it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from kdtree_jax.errors import UserError

# A model, a tokenizer or an adapter has one of these. The first that exists fixes the commit.
_ANCHORS = "config.json", "tokenizer_config.json", "tokenizer.json", "adapter_config.json"
_OPEN_ALTERNATIVES = {"z-lab/kimi-k2.6-dflash": "z-lab/Kimi-K2.5-DFlash"}
_DOWNLOAD_THREADS = 8


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, and its folder in the Hugging Face cache."""

    repo_id: str
    folder: Path  # named after the commit
    online: bool  # if not, the repository counts as having only what the cache holds

    @classmethod
    def open(cls, repo_id: str, revision: str | None) -> "Snapshot":
        try:
            return cls(repo_id, _resolve(repo_id, revision), online=True)
        except UserError as error:
            if (folder := _cached_folder(repo_id, revision)) is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                reason = _reason(error.__cause__ or error)
                problem = f"the hub did not serve {repo_id} ({reason}), so its cached copy is used"
                warnings.warn(problem, stacklevel=1)
            return cls(repo_id, folder, online=False)

    def has(self, name: str) -> bool:
        """Whether the repository has the file. Downloads nothing."""
        if (self.folder / name).exists():
            return True
        with _explained(self.repo_id, self.folder.name):
            return self.online and _exists(self.repo_id, name, self.folder.name)

    def fetch(self, names: Sequence[str]) -> None:
        _in_parallel(self._download, self._missing(names))

    def fetch_if_present(self, names: Sequence[str]) -> None:
        def fetch_one(name: str) -> None:
            if not (self.folder / name).exists() and self.has(name):
                self._download(name)

        _in_parallel(fetch_one, names)

    def bytes_to_fetch(self, names: Sequence[str]) -> int:
        """The size of those files that the cache lacks. Downloads nothing."""

        def size(name: str) -> int:
            self._require_online(name)
            with _explained(self.repo_id, self.folder.name, name):
                return _metadata(self.repo_id, name, self.folder.name).size or 0

        return sum(_in_parallel(size, self._missing(names)))

    def list_files(self) -> list[str]:
        """The last resort, for files whose names nothing records."""
        if not self.online:
            return []
        with _explained(self.repo_id, self.folder.name):
            return huggingface_hub.list_repo_files(self.repo_id, revision=self.folder.name)

    def _missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def _download(self, name: str) -> None:
        self._require_online(name)
        with _explained(self.repo_id, self.folder.name, name):
            huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.folder.name)

    def _require_online(self, name: str) -> None:
        if not self.online:
            raise UserError(
                f"{name} of {self.repo_id} is not in the cache, and the hub is offline; "
                "run again with a connection, and the download continues"
            )


def _resolve(repo_id: str, revision: str | None) -> Path:
    with _explained(repo_id, revision):
        for name in _ANCHORS:
            if _exists(repo_id, name, revision):
                # A download by the branch's name records its commit, for later runs offline.
                path = huggingface_hub.hf_hub_download(repo_id, name, revision=revision)
                return Path(path).parent
    at = "" if revision is None else f" at revision {revision}"
    raise UserError(f"{repo_id} is not a folder, and the hub has no config.json for it{at}")


def _cached_folder(repo_id: str, revision: str | None) -> Path | None:
    for name in _ANCHORS:
        with _explained(repo_id, revision):
            path = huggingface_hub.try_to_load_from_cache(repo_id, name, revision=revision)
        if isinstance(path, str):
            return Path(path).parent
    return None


def _metadata(repo_id: str, name: str, revision: str | None) -> huggingface_hub.HfFileMetadata:
    url = huggingface_hub.hf_hub_url(repo_id, name, revision=revision)
    return huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _exists(repo_id: str, name: str, revision: str | None) -> bool:
    try:
        _metadata(repo_id, name, revision)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except errors.HfHubHTTPError as error:
        if _is_not_found(error):
            return False
        raise
    return True


def _is_not_found(error: BaseException | None) -> bool:
    """By the status, since mirrors leave out the header that names the kind of error."""
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def _in_parallel[T](job: Callable[[str], T], names: Sequence[str]) -> list[T]:
    """The results come in any order. The first failure cancels the jobs that still wait."""
    pool = ThreadPoolExecutor(_DOWNLOAD_THREADS)
    try:
        return [done.result() for done in as_completed([pool.submit(job, name) for name in names])]
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _explained(repo_id: str, revision: str | None, name: str | None = None) -> Iterator[None]:
    """Turns a failure of huggingface_hub's into one line."""
    try:
        yield
    except Exception as error:  # its HTTP client and Xet raise types that share no base class
        problem = _problem(error, revision, name)
        alternative = _OPEN_ALTERNATIVES.get(repo_id.lower())
        if alternative and isinstance(error, errors.HfHubHTTPError):
            problem += f"; {alternative} is open, and also drafts for Kimi K2.6"
        raise UserError(f"{repo_id} {problem}") from error


def _problem(error: Exception, revision: str | None, name: str | None) -> str:
    match error:
        case errors.GatedRepoError():
            return "is gated; request access on huggingface.co and run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "is not a folder, and the hub has no such repository that you may read"
        case errors.RevisionNotFoundError():
            return f"has no branch, tag or commit named {revision}"
        case errors.OfflineModeIsEnabled():
            return "is not a folder or in the Hugging Face cache, and HF_HUB_OFFLINE is set"
        case errors.HFValidationError():
            return f"is not a folder or a valid hub id ({_reason(error)})"
    if name is not None and (_is_not_found(error) or _is_not_found(error.__cause__)):
        return f"lacks {name}, which its own index lists"
    return f"could not be downloaded ({_reason(error)}); run again, and the download continues"


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the wrapper only advises checking the connection
    return (str(error).strip() or type(error).__name__).splitlines()[0]
