"""Python's ctypes say what the C headers do. The compiler judges, by generated assertions."""

import ast
import ctypes
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from ucm import _ids, _native

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/ucm"
PRIVATE = ROOT / "src/python_abi.h"
HEADERS = """ucm/key.h ucm/store.h python_abi.h base/metrics.h tier/bridge.h inspect/types.h
    answers/types.h answers/guards/guard.h sparse/sparse.h rope/rope.h"""
SCALARS = {
    ctypes.c_bool: ["_Bool"],
    ctypes.c_int32: ["int"],
    ctypes.c_uint32: ["unsigned"],
    ctypes.c_int64: ["long", "long long"],
    ctypes.c_uint64: ["unsigned long", "unsigned long long"],
    ctypes.c_float: ["float"],
    ctypes.c_double: ["double"],
}
FLATTENED = {("Question", "text"): "text.data", ("Question", "text_bytes"): "text.size"}


def is_struct(value):
    return isinstance(value, type) and issubclass(value, ctypes.Structure)


STRUCTS = [each for each in vars(_native).values() if is_struct(each)]
FUNCTIONS = [each for each in vars(_native).values() if isinstance(each, ctypes._CFuncPtr)]


def prototypes(*headers):
    """Each export's result type and parameters. ctypes passes an enum as an int."""
    text = "".join(header.read_text() for header in headers)
    text = re.sub(r"\benum \w+", "int", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL))
    found = re.findall(r"^UCM_API ([^;(]*?)(\w+)\(([^;]*)\);", text, re.MULTILINE)
    return {name: (result, parameters) for result, name, parameters in found}


def c_name(struct):
    return "struct ucm" + re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", struct.__name__)


def is_among(value, types):
    return " || ".join(f"__builtin_types_compatible_p(__typeof__({value}), {one})" for one in types)


def has_type(value, kind):
    if kind is None:
        return is_among(value, ["void"])
    if kind is ctypes.c_void_p:
        return f"__builtin_classify_type({value}) == __builtin_classify_type((void *)0)"
    if kind is ctypes.c_char_p:
        return is_among(f"*{value}", ["char", "ucm_id"])
    if issubclass(kind, ctypes._Pointer):
        return has_type(f"*{value}", kind._type_)
    return is_among(value, [c_name(kind)] if is_struct(kind) else SCALARS[kind])


def asserting(subject, claims):
    return "".join(f'_Static_assert({claim}, "{subject}");\n' for claim in claims)


def struct_source(struct, name=None):
    name = name or c_name(struct)
    claims = [f"sizeof({name}) == {ctypes.sizeof(struct)}"]
    for field, kind in struct._fields_:
        member = FLATTENED.get((struct.__name__, field), field)
        value = f"(({name} *)0)->{member}"
        claims.append(f"offsetof({name}, {member}) == {getattr(struct, field).offset}")
        claims.append(f"sizeof({value}) == {ctypes.sizeof(kind)}")
        if kind in SCALARS or is_struct(kind):
            address = kind is ctypes.c_uint64 and has_type(value, ctypes.c_void_p)
            claims.append(f"{has_type(value, kind)} || {address or 0}")
    return asserting(name, claims)


def function_source(function):
    name = function.__name__
    result, parameters = prototypes(PRIVATE, *ROOT.glob("include/ucm/*.h"))[name]
    values = [] if parameters == "void" else re.findall(r"(\w+)\s*(?:,|$)", parameters)
    claims = [f"{len(values)} == {len(function.argtypes)}"]
    claims += map(has_type, values, function.argtypes)
    claims.append(has_type(f"checked_{name}({', '.join(values)})", function.restype))
    return f"{result} checked_{name}({parameters}) {{\n{asserting(name, claims)}}}\n"


def complaints(source):
    includes = "".join(f"#include <{header}>\n" for header in HEADERS.split())
    folders = [f"-I{ROOT}/include", f"-I{ROOT}/src"]
    command = ["cc", "-fsyntax-only", "-w", "-D_GNU_SOURCE", *folders, "-xc", "-"]
    result = subprocess.run(command, input=includes + source, capture_output=True, text=True)
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr


def test_every_struct_matches():
    assert len(STRUCTS) >= 25
    assert complaints("".join(map(struct_source, STRUCTS))) == ""


def test_every_signature_matches():
    assert complaints("".join(map(function_source, FUNCTIONS))) == ""


def test_every_constant_matches():
    constants = {
        name: value
        for name, value in vars(_native).items()
        if name.isupper() and type(value) is int
    }
    claims = [f"sizeof(ucm_id) == {constants.pop('ID_BYTES')}"]
    claims += [f"UCM_{name} == {value}" for name, value in constants.items()]
    claims += [f"UCM_EXTRA_{kind.name} == {kind.value}" for kind in _ids.ExtraKind]
    assert complaints("".join(asserting(claim, [claim]) for claim in claims)) == ""


def test_the_only_other_struct_matches_the_cuda_kernels():
    """Its module needs torch, so the class is run alone."""
    (node,) = (
        node
        for file in PACKAGE.rglob("*.py")
        if file.name != "_native.py"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef) and "Structure" in "".join(map(ast.unparse, node.bases))
    )
    scope = {"ctypes": ctypes}
    exec(ast.unparse(node), scope)
    (kernels,) = PACKAGE.rglob("kernels.cu")
    definition = re.search(r"struct call {.*?};", kernels.read_text(), re.DOTALL)[0]
    assert complaints(definition + struct_source(scope[node.name], "struct call")) == ""


def test_one_header_declares_just_the_private_calls_that_python_binds():
    assert [file for file in ROOT.glob("src/**/*.[ch]") if "UCM_API" in file.read_text()] == [
        PRIVATE
    ]
    named = {
        name
        for file in PACKAGE.rglob("*.py")
        for name in re.findall(r'"(ucm_private_\w+)"', file.read_text())
    }
    bound = {each.__name__ for each in FUNCTIONS if each.__name__.startswith("ucm_private_")}
    assert named == bound == prototypes(PRIVATE).keys()


@pytest.mark.parametrize(
    ("name", "result", "arguments"),
    [
        ("ucm_task_wait", ctypes.c_int64, [ctypes.c_void_p, ctypes.c_int64]),
        ("ucm_task_wait", None, [ctypes.c_void_p, ctypes.c_int64]),
        ("ucm_task_wait", ctypes.c_int, [ctypes.c_void_p]),
        ("ucm_task_wait", ctypes.c_int, [ctypes.c_void_p, ctypes.c_int]),
        ("ucm_task_wait", ctypes.c_int, [ctypes.c_void_p, ctypes.c_uint64]),
        ("ucm_task_wait", ctypes.c_int, [ctypes.c_void_p, ctypes.c_void_p]),
        ("ucm_store_stats", ctypes.c_int, [ctypes.c_void_p, ctypes.POINTER(_native.Batch)]),
    ],
)
def test_a_wrong_signature_is_caught(name, result, arguments):
    wrong = SimpleNamespace(__name__=name, restype=result, argtypes=arguments)
    assert re.search(f"assert.*{name}", complaints(function_source(wrong)))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda fields: fields[:-1],
        lambda fields: (*fields[1:], fields[0]),
        lambda fields: (*fields[:-1], (fields[-1][0], ctypes.c_uint8)),  # hidden by padding
        lambda fields: (*fields[:-1], (fields[-1][0], ctypes.c_float)),
    ],
)
def test_a_wrong_struct_is_caught(spoil):
    wrong = type("Part", (ctypes.Structure,), {"_fields_": spoil(_native.Part._fields_)})
    assert re.search("assert.*ucm_part", complaints(struct_source(wrong)))
