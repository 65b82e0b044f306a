import lzma
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from bitkiln._errors import Error

_MAX_MEMBERS = 500_000
_MAX_BYTES = 8 << 30


def extract(archive: Path, destination: Path, title: str) -> None:
    """Unpacks a tar archive of plain files and directories, or nothing of any other."""
    try:
        with tarfile.open(archive) as tar:
            for member in _vetted(tar, title):
                target = destination / member.name
                (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
                if source := tar.extractfile(member):
                    with source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
                    target.chmod(0o755 if member.mode & 0o100 else 0o644)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Error(f"{title} is not a readable tar archive: {error}") from error


def _vetted(tar: tarfile.TarFile, title: str) -> list[tarfile.TarInfo]:
    members: list[tarfile.TarInfo] = []
    size = 0
    for member in tar:
        if fault := _fault(member):
            raise Error(f"{title} is refused: its member {member.name!r} {fault}")
        members.append(member)
        size += member.size
        if len(members) > _MAX_MEMBERS or size > _MAX_BYTES:
            raise Error(
                f"{title} is refused: it holds over {_MAX_MEMBERS} files or {_MAX_BYTES >> 30} GiB"
            )
    return members


def _fault(member: tarfile.TarInfo) -> str | None:
    path = PurePosixPath(member.name)
    if path.is_absolute() or ".." in path.parts or "\0" in member.name:
        return "lies outside the tree"
    if member.issym() or member.islnk():
        return "is a link"
    if not (member.isfile() or member.isdir()):
        return "is neither a file nor a directory"
    return None
