"""Serves `/v1/files`, on the event loop. Anthropic's clients get their own API's objects."""

from datetime import UTC, datetime
from functools import partial

import anyio
import anyio.to_thread
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from engine import InvalidRequestError
from frontends._openai.fields import Json
from frontends._openai.paging import page_of
from frontends._server.errors import json_response
from frontends._server.notices import current_notices
from frontends._storage.file_parts import no_such_file
from frontends._storage.files import FileStore, StoredFile
from frontends._storage.tenants import current_storage
from frontends._storage.uploads import MAX_FORM_BYTES, UploadForm

_LIFETIME_FIELDS = ("expires_after[seconds]", "expires_in_seconds")
_KNOWN_FIELDS = ("purpose", "expires_after[anchor]", *_LIFETIME_FIELDS)


async def upload_file(request: Request) -> Response:
    """Store the form's file. Nothing is left of an upload that fails or is cancelled."""
    store = _store()
    await anyio.to_thread.run_sync(store.remove_expired)  # They would count against the quota.
    content_length = request.headers.get("content-length", "")
    if content_length.isdecimal():
        store.check_fits(int(content_length[:20]) - MAX_FORM_BYTES)
    upload = store.new_upload()
    try:
        form = UploadForm(request.headers.get("content-type", ""), upload)
        await form.receive(request)
        current_notices().add_ignored(name for name in form.fields if name not in _KNOWN_FIELDS)
        purpose = form.fields.get("purpose", "user_data")[:64]
        commit = partial(upload.commit, form.filename or "", purpose, _lifetime(form.fields))
        record = await anyio.to_thread.run_sync(commit)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(upload.close)
    return json_response(_describe(request, record))


async def list_files(request: Request) -> Response:
    """Return a page of the caller's files, by default from the newest on."""
    purpose = request.query_params.get("purpose")
    records = {record.id: record for record in _store().all() if purpose in (None, record.purpose)}
    wanted_ids = request.query_params.getlist("ids[]")
    if wanted_ids:
        records = {file_id: records[file_id] for file_id in wanted_ids if file_id in records}
    page = page_of(request, records, partial(_describe, request), 1000, ids_sort_by_age=True)
    return json_response(page)


async def show_file(request: Request) -> Response:
    """Return the description of the file that the path names."""
    return json_response(_describe(request, _named_file(request)))


async def download_file(request: Request) -> Response:
    """Return the file's bytes, as a download that no browser would display."""
    record = _named_file(request)
    return FileResponse(
        _store().path(record),
        media_type="application/octet-stream",
        filename=record.filename or record.id,
        headers={"x-content-type-options": "nosniff"},
    )


async def delete_file(request: Request) -> Response:
    """Remove the file that the path names."""
    record = _named_file(request)
    await anyio.to_thread.run_sync(_store().remove, record)
    if _is_from_anthropic_client(request):
        return json_response({"id": record.id, "type": "file_deleted"})
    return json_response({"id": record.id, "object": "file", "deleted": True})


def _store() -> FileStore:
    storage = current_storage()
    assert storage is not None and isinstance(storage.files, FileStore)
    return storage.files


def _named_file(request: Request) -> StoredFile:
    file_id = request.path_params["file_id"]
    record = _store().get(file_id)
    if record is None:
        raise no_such_file(file_id, "file_id")
    return record


def _lifetime(fields: dict[str, str]) -> int | None:
    for name in _LIFETIME_FIELDS:
        text = fields.get(name)
        if text is None:
            continue
        if not text.isdecimal() or len(text) > 9 or int(text) == 0:
            raise InvalidRequestError("must be a number of seconds from 1 to 999,999,999", name)
        return int(text)
    return None


def _is_from_anthropic_client(request: Request) -> bool:
    return "anthropic-version" in request.headers


def _describe(request: Request, record: StoredFile) -> Json:
    if _is_from_anthropic_client(request):
        return {
            "id": record.id,
            "type": "file",
            "filename": record.filename,
            "mime_type": record.media_type,
            "size_bytes": record.num_bytes,
            "created_at": datetime.fromtimestamp(record.created_at, UTC),
            "expires_at": record.expires_at and datetime.fromtimestamp(record.expires_at, UTC),
            "downloadable": True,
        }
    return {
        "id": record.id,
        "object": "file",
        "filename": record.filename,
        "bytes": record.num_bytes,
        "purpose": record.purpose,
        "status": "processed",
        "created_at": int(record.created_at),
        "expires_at": record.expires_at and int(record.expires_at),
    }
