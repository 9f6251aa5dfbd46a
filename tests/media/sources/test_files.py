import os
from pathlib import Path

import pytest

from media import MediaError, MediaTooLarge

pytestmark = pytest.mark.anyio


@pytest.fixture
def allowed(tmp_path):
    folder = tmp_path / "allowed"
    (folder / "sub").mkdir(parents=True)
    (folder / "a b.png").write_bytes(b"inside")
    (folder / "inward").symlink_to(folder / "a b.png")
    (folder / "outward").symlink_to(tmp_path / "allowed-not" / "secret")
    (folder / "door").symlink_to(tmp_path / "allowed-not")
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "fifo")
    (tmp_path / "allowed-not").mkdir()
    (tmp_path / "allowed-not" / "secret").write_bytes(b"outside")
    return folder


async def refusal(loader, source):
    with pytest.raises(MediaError) as caught:
        await loader.read(source)
    return str(caught.value)


async def test_strings_are_refused_by_default_whether_or_not_the_file_exists(allowed, make_loader):
    file = allowed / "a b.png"
    sources = (str(file), file.as_uri(), str(allowed / "missing"), "", "aGVsbG8=")
    (message,) = {await refusal(make_loader(), source) for source in sources}
    assert "allowed_local_media_path" in message


async def test_files_inside_the_folder_are_read(allowed, make_loader, monkeypatch):
    monkeypatch.chdir(allowed.parent)
    Path("alias").symlink_to(allowed)
    uri = (allowed / "a b.png").as_uri()
    for folder in (str(allowed), "alias"):
        loader = make_loader(allowed_local_media_path=folder)
        for source in (
            f"{allowed}/a b.png",
            f"{allowed}/sub/../a b.png",
            f"{allowed}/inward",
            "allowed/a b.png",
            uri,
            uri.replace("file://", "FILE://localhost"),
        ):
            assert await loader.read(source) == b"inside"


async def test_every_other_path_gets_one_refusal_that_names_no_path(allowed, make_loader):
    loader = make_loader(allowed_local_media_path=str(allowed))
    names = ["../allowed-not/secret", "../missing", "missing", "outward", "door/secret", "loop"]
    names += ["loop/../outward", "sub", "", "fifo", "a\0b", "\ud800", "x" * 5000]
    sources = [f"{allowed}/{name}" for name in names]
    sources += [f"file://{allowed}/%2e%2e/allowed-not/secret", f"file://host{allowed}/inward"]
    (message,) = {await refusal(loader, source) for source in sources}
    assert "/" not in message


async def test_link_swapped_in_after_resolving_is_not_followed(allowed, make_loader, monkeypatch):
    (allowed / "sub" / "secret").write_bytes(b"decoy")
    resolve, resolved = os.path.realpath, []

    def resolve_then_swap(path):
        result = resolve(path)
        if result.endswith("secret"):
            resolved.append(result)
            if len(resolved) == 2:  # The first was for the size.
                (allowed / "sub").rename(allowed / "old")
                (allowed / "door").rename(allowed / "sub")
        return result

    monkeypatch.setattr(os.path, "realpath", resolve_then_swap)
    loader = make_loader(allowed_local_media_path=str(allowed))
    assert "not a readable file" in await refusal(loader, f"{allowed}/sub/secret")


async def test_path_objects_and_bytes_are_the_programs_own(allowed, make_loader):
    loader = make_loader()
    assert await loader.read(allowed / "outward") == b"outside"
    assert await loader.read(b"raw") == b"raw"
    assert "No such file" in await refusal(loader, allowed / "missing")
    assert "not a regular file" in await refusal(loader, allowed / "fifo")
    assert str(allowed) not in await refusal(loader, allowed / "missing")


async def test_byte_limit_is_exact(allowed, make_loader):
    for source in (allowed / "a b.png", f"{allowed}/a b.png", b"inside"):
        fields = {"allowed_local_media_path": str(allowed)}
        assert await make_loader(max_media_bytes=6, **fields).read(source) == b"inside"
        with pytest.raises(MediaTooLarge):
            await make_loader(max_media_bytes=5, **fields).read(source)


async def test_no_more_is_read_than_was_charged(allowed, make_loader):
    file, charges = allowed / "a b.png", []

    def charge_and_grow(n):
        charges.append(n)
        file.write_bytes(b"inside, and more")

    assert await make_loader().read(file, charge_and_grow) == b"inside"
    assert charges == [6]


async def test_error_from_charge_passes_through(allowed, make_loader):
    with pytest.raises(ZeroDivisionError):
        await make_loader().read(allowed / "inward", lambda n: n / 0)


async def test_other_schemes_and_types_are_named(make_loader):
    assert "ftp:// URLs" in await refusal(make_loader(), "ftp://127.0.0.1/a.png")
    assert "not int" in await refusal(make_loader(), 3)
