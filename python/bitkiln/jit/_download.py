import http.client
import time
import urllib.error
import urllib.request
from pathlib import Path

from bitkiln._errors import Error
from bitkiln.jit._bridge import Interrupted, logger, progress_bar
from bitkiln.jit._trees import CHUNK_BYTES

_ATTEMPTS = 3
_STALL_SECONDS = 60
_MAX_BYTES = 4 << 30
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def download(url: str, destination: Path, title: str, timeout: float) -> None:
    """Tries again after faults that may pass, for `timeout` seconds in all."""
    deadline = time.monotonic() + timeout
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            return _transfer(url, destination, title, deadline)
        except (OSError, http.client.HTTPException, ValueError) as error:
            message = f"cannot download {url}: {error}"
            pause = attempt / 4
            if isinstance(error, ValueError) or (
                isinstance(error, urllib.error.HTTPError) and error.code not in _PASSING_STATUSES
            ):
                raise Error(message) from error
            if attempt == _ATTEMPTS or time.monotonic() + pause >= deadline:
                raise Interrupted(message) from error
            logger.info("%s; trying again", message)
            time.sleep(pause)


def _transfer(url: str, destination: Path, title: str, deadline: float) -> None:
    stall = min(_STALL_SECONDS, max(deadline - time.monotonic(), 0.01))
    with urllib.request.urlopen(url, timeout=stall) as response, destination.open("wb") as file:
        expected = int(response.headers.get("Content-Length") or 0)
        with progress_bar(title, total=expected or None, unit="B", unit_scale=True) as bar:
            while chunk := response.read1(CHUNK_BYTES):
                file.write(chunk)
                bar.update(len(chunk))
                if file.tell() > _MAX_BYTES:
                    raise Error(f"{url} is larger than the limit of {_MAX_BYTES >> 30} GiB")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
        if file.tell() < expected:
            raise ConnectionError(f"only {file.tell()} of {expected} bytes arrived")
