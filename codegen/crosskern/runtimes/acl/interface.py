"""The part of CANN's C interface that is used: its functions, and the codes of types, formats and errors."""

from ctypes import CDLL, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, TypeAlias

from crosskern.errors import EnvironmentFailure

Declarations: TypeAlias = dict[str, tuple[Any, ...]]  # the type of the result, then those of the parameters

# aclDataType and aclFormat, by the names that NumPy and the tables use.
TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7, "uint32": 8}
TYPES |= {"int64": 9, "uint64": 10, "float64": 11, "bool": 12, "complex64": 16, "complex128": 17, "bfloat16": 27}
TYPES |= {"float8_e5m2": 35, "float8_e4m3fn": 36, "float8_e8m0fnu": 37}
FORMATS = {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "HWCN": 16, "NDHWC": 27, "FRACTAL_NZ": 29}
FORMATS |= {"NCDHW": 30, "NDC1HWC0": 32, "FRACTAL_Z_3D": 33, "NC": 35, "NCL": 47}

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
HUGE_PAGES_FIRST = 0

ALREADY_INITIALISED, NO_KERNEL = 100002, 561003
NOT_INSTALLED = (561107, 561112)
_MEANINGS = {
    161001: "a null argument",
    161002: "an invalid argument",
    207001: "out of memory",
    207004: "no device",
    361001: "an error of the runtime",
    507014: "a timeout on an AI Core",
    507015: "an exception on an AI Core",
    507018: "an exception on the AI CPU",
    507035: "an exception on a vector core",
    561001: "shape inference failed",
    561002: "tiling failed",
    NO_KERNEL: "no kernel fits",
    561107: "ASCEND_OPP_PATH is not set",
    561112: "the package of kernels is not installed",
}

_SIZES, _HANDLE = POINTER(c_int64), c_void_p
ARRAYS: dict[str, Any] = {"IntArray": c_int64, "FloatArray": c_float, "BoolArray": c_bool}  # with their items' types
ARRAYS |= {"TensorList": _HANDLE, "ScalarList": _HANDLE}
RUNTIME: Declarations = {
    "aclInit": (c_int, c_char_p),
    "aclFinalize": (c_int,),
    "aclGetRecentErrMsg": (c_char_p,),
    "aclrtGetSocName": (c_char_p,),
    "aclrtGetDeviceCount": (c_int, POINTER(c_uint32)),
    "aclrtSetDevice": (c_int, c_int),
    "aclrtResetDevice": (c_int, c_int),
    "aclrtCreateStream": (c_int, POINTER(_HANDLE)),
    "aclrtSynchronizeStream": (c_int, _HANDLE),
    "aclrtDestroyStream": (c_int, _HANDLE),
    "aclrtMalloc": (c_int, POINTER(c_void_p), c_size_t, c_int),
    "aclrtFree": (c_int, c_void_p),
    "aclrtMemset": (c_int, c_void_p, c_size_t, c_int, c_size_t),
    "aclrtMemcpy": (c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_int),
}
DESCRIPTORS: Declarations = {
    "aclCreateTensor": (_HANDLE, _SIZES, c_uint64, c_int, _SIZES, c_int64, c_int, _SIZES, c_uint64, c_void_p),
    "aclCreateScalar": (_HANDLE, c_void_p, c_int),
    **{f"aclCreate{kind}": (_HANDLE, POINTER(item), c_uint64) for kind, item in ARRAYS.items()},
    **{f"aclDestroy{kind}": (c_int, _HANDLE) for kind in ("Tensor", "Scalar", *ARRAYS)},
    "aclGetViewShape": (c_int, _HANDLE, POINTER(_SIZES), POINTER(c_uint64)),
    "aclSetAclOpExecutorRepeatable": (c_int, _HANDLE),
    "aclDestroyAclOpExecutor": (c_int, _HANDLE),
}
LAUNCH = (c_int, c_void_p, c_uint64, _HANDLE, _HANDLE)  # of the workspace, its size, the executor and the stream


def declared(library: CDLL, declarations: Declarations) -> dict[str, Any]:
    functions = {}
    for name, (result, *parameters) in declarations.items():
        try:
            functions[name] = function = library[name]
        except AttributeError as error:
            raise EnvironmentFailure(f"{error}; install CANN 8.0 or later") from None
        function.restype, function.argtypes = result, parameters
    return functions


def describe_status(status: int) -> str:
    return f"{status} ({_MEANINGS[status]})" if status in _MEANINGS else str(status)
