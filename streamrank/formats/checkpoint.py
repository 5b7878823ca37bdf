"""The checkpoint encoding: an uncompressed .npz archive without pickle."""

import zipfile
from typing import IO, Any

import numpy as np
import orjson

from streamrank.common.errors import StreamrankError
from streamrank.common.parallel import run_in_parallel
from streamrank.state import State

FORMAT = 2  # adds optional arrays, which a reader of format 1 would silently ignore
READABLE_FORMATS = (1, 2)
_HEADER_MEMBER, _ARRAY_PREFIX = "head", "arrays/"


class CheckpointError(StreamrankError):
    """A checkpoint or the state directory cannot be used."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is truncated or corrupt."""


def write_state(file: IO[bytes], state: State) -> None:
    header = orjson.dumps({"format": FORMAT, "meta": state.meta, "arrays": list(state.arrays)})
    members: dict[str, Any] = {_ARRAY_PREFIX + name: array for name, array in state.arrays.items()}
    members[_HEADER_MEMBER] = np.frombuffer(header, np.uint8)
    np.savez(file, **members)


def read_state(file: IO[bytes], name: str) -> State:
    """Decode a checkpoint, verifying each member's CRC. `name` identifies it in errors."""
    try:
        with zipfile.ZipFile(file) as archive:
            header = orjson.loads(_read_array(archive, _HEADER_MEMBER).tobytes())
            if header["format"] not in READABLE_FORMATS:
                raise CheckpointError(
                    f"{name} has checkpoint format {header['format']}, and this release reads "
                    f"formats up to {max(READABLE_FORMATS)}: run the release that wrote it"
                )
            return State(header["meta"], _read_arrays(archive, header["arrays"]))
    except CheckpointError:
        raise
    except Exception as error:  # damage surfaces as almost any error of zipfile's or NumPy's
        raise DamagedCheckpointError(f"{name} is damaged ({error})") from error


def _read_arrays(archive: zipfile.ZipFile, keys: list[str]) -> dict[str, Any]:
    """Read the arrays `keys` in two threads, since copying and the CRC release the GIL."""
    sizes = {key: archive.getinfo(f"{_ARRAY_PREFIX}{key}.npy").file_size for key in keys}
    remaining, arrays = iter(sorted(keys, key=sizes.__getitem__, reverse=True)), dict.fromkeys(keys)

    def read_remaining() -> None:
        for key in remaining:
            arrays[key] = _read_array(archive, _ARRAY_PREFIX + key)

    run_in_parallel([read_remaining, read_remaining], sum(sizes.values()) // 8)
    return arrays


def _read_array(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        # The CRC is checked at the member's end, which a damaged shape would never reach.
        if member.read(1):
            raise ValueError(f"{name} is longer than its shape")
    return array
