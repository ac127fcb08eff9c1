"""Downloads a large file into the hub's cache so that a later run can go on where a failed one stopped.

The hub's client retries within a run, but its newer releases delete what has arrived when they give up.
"""

import hashlib
import re
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, file_download
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]


def prefetch(repository: str, name: str, snapshot: Path) -> None:
    """Leaves the file among the cache's blobs, where hf_hub_download finds it. One with no checksum is left out.

    `snapshot` is the commit's folder: CACHE/models--owner--name/snapshots/COMMIT.
    """
    url = hub.hf_hub_url(repository, name, revision=snapshot.name)
    try:
        metadata = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # of any HTTP library; hf_hub_download asks again, with retries, and reports it
        return
    checksum, size = metadata.etag or "", metadata.size or 0
    if not re.fullmatch("[0-9a-f]{64}", checksum) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return

    storage = snapshot.parents[1]
    blob, partial = storage / "blobs" / checksum, storage / "blobs" / f"{checksum}.incomplete"
    lock = storage.parent / ".locks" / storage.name / f"{checksum}.lock"  # the client's own
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        while not blob.exists():
            with partial.open("ab") as file:
                kept = file.tell()
                if kept < size:
                    headers = build_hf_headers()
                    file_download.http_get(
                        url, file, resume_size=kept, headers=headers, expected_size=size, displayed_filename=name
                    )
            if kept and _sha256(partial) != checksum:
                partial.unlink()  # and once more, from the start
            else:
                partial.rename(blob)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
