"""Arrays as the bytes of .npy files. Nothing is ever unpickled."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from numpy.lib import format as npy

from cafm.utils.errors import Unreadable

LARGEST = float(np.finfo(np.float32).max)


def array_bytes(array: np.ndarray) -> bytes:
    """Serialize an array as `np.save` does, but without building the same header for every sample."""
    return _header_bytes(array.shape, array.dtype) + array.tobytes()


def read_array(data: bytes, any_numbers: bool = False) -> np.ndarray:
    """Read an .npy file as `np.load` does, but without a copy or parsing the same header for every sample.

    It must hold uint8 or floats, unless `any_numbers` allows other integers and booleans.
    """
    start = data.find(b"\n", 10) + 1
    try:
        shape, fortran, dtype = _parse_header(data[:start])
        if dtype.kind not in ("biuf" if any_numbers else "f") and dtype != np.uint8:
            raise ValueError(f"it holds {dtype}, not {'real numbers' if any_numbers else 'uint8 or floats'}")
        return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # a damaged header also fails in Python's tokenizer
        raise Unreadable(f"its array is unusable: {error}") from error


def require_finite(x: np.ndarray) -> np.ndarray:
    """Return the array, or raise `Unreadable` if float32 cannot hold it."""
    if x.dtype.kind == "f" and x.size and not float(np.abs(x).max()) <= LARGEST:
        raise Unreadable("it holds values that are not finite in float32")
    return x


@lru_cache(64)
def _header_bytes(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file := BytesIO(), header)
    return file.getvalue()


@lru_cache(64)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file = BytesIO(header)
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
