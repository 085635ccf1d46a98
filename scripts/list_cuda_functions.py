"""Rewrites the null GPU's lists of CUDA functions from installed wheels.

    python scripts/list_cuda_functions.py SITE_PACKAGES [SITE_PACKAGES ...]

Give it folders that hold PyTorch with its NVIDIA wheels, and nvidia-ml-py. It needs `nm`.
Functions that are already listed stay, so one new release can be added by itself.
The lists' format is described in crates/memfit-null-gpu/functions/stand_ins.txt.
"""

from __future__ import annotations

import argparse
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LISTS = Path(__file__).parent.parent / "crates/memfit-null-gpu/functions/generated"
HEADING = "# Written by scripts/list_cuda_functions.py. Do not edit.\n"
FAMILIES = {
    "runtime": r"(__)?cuda[A-Z]",
    "cufile": r"cuFile",
    "driver": r"cu[A-Z]",
    "nvml": r"nvml[A-Z]",
    "cublas": r"cublas[A-Z]",
    "cudnn": r"cudnn[A-Z]",
    "cufft": r"cufft[A-Z]",
    "cupti": r"cupti[A-Z]",
    "curand": r"curand[A-Z]",
    "cusolver": r"cusolver[A-Z]",
    "cusparse": r"cusparse[A-Z]",
    "nccl": r"nccl[A-Z]",
    "nvjpeg": r"nvjpeg[A-Z]",
    "nvshmem": r"nvshmem",
}
LIBRARY = re.compile(
    r"lib(cudart|cublas|cudnn\.|cufft\.|cufile\.|cupti|curand|cusolver|cusparse|nccl|nvjpeg)"
)
PROTOTYPE_HEADERS = ("cublas_api.h", "cufft.h", "cufftXt.h", "cusolverDn.h", "cusparse.h")

# Functions that only launch kernels or keep settings. Their prototypes say what they must write.
ONLY_LAUNCHES = re.compile(
    r"""cublas([SDCZH]|I[sdcz]|Sc|Dz)(?!etP|etM|etV|etS|etW|etA|etL|etE|etF|etK|rotm?g|estroy|ot)[a-z]\w*
    |cublas(Gemm\w*Ex|DotEx|DotcEx|Nrm2Ex|AxpyEx|ScalEx)(_64)?
    |cufft(Exec\w+|XtExec|Destroy|Set(Stream|WorkArea|AutoAllocation)|(Xt)?(MakePlan|GetSize)\w*)
    |cusolverDn(Create\w*|Destroy\w*|SetStream|X(gesvdj|syevj)Set\w+
        |[SDCZX](ge(qrf|svd|trf|trs|ev)|(or|un)[gm]qr|potr|(sy|he)ev|sytr[fs])\w*)
    |cusparse(Create\w*|Destroy\w*|Set(Mat\w+|PointerMode|Stream)|(Csr|Coo|DnMat|SpMat)Set\w+
        |(SDDMM|Sp(MM|MV|SM|SV|GEMM))(_\w+)?|X(coo2csr|csr2coo|coosort\w+|csrsort\w*|csrgeam2Nnz)
        |[SDCZ](bsr(mm|mv|sm2|sv2)|csrgeam2)\w*)""",
    re.VERBOSE,
)
HOST_OUTPUT = re.compile(
    r"(?i)result|l?work(Size|spaceInBytes\w+)|lwork|p?bufferSize\w*|(dev|d_)?info(Array)?|nnzTotal\w+"
    r"|(h_)?meig(64)?|h_err_sigma|h_R_nrmF"
)
# A result of unknown type is at least a half.
BYTES = {"void": 2, "int": 4, "float": 4, "cuComplex": 8, "double": 8, "int64_t": 8, "size_t": 8}
BYTES["cuDoubleComplex"] = 16


class Parameter(NamedTuple):
    kind: str
    name: str
    is_output: bool


def symbols(library: Path, which: str) -> Iterator[str]:
    listing = subprocess.run(["nm", "-D", which, library], capture_output=True, text=True, check=True)
    for line in listing.stdout.splitlines():
        kind, name = line.split()[-2:]
        if kind in "TUW":
            yield name.partition("@")[0]


def source(header: Path) -> str:
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(errors="replace"), flags=re.DOTALL)


def prototypes(header: Path) -> Iterator[tuple[str, list[Parameter]]]:
    """Each function's integer and pointer parameters. Floats travel in other registers."""
    for name, listed in re.findall(r"\b(cu\w+)\s*\(([^()]*)\)\s*;", source(header)):
        parameters = []
        for text in listed.split(","):
            words = re.findall(r"\w+", text) or ["void"]
            is_pointer = "*" in text or "[" in text
            if is_pointer or words[0] not in ("float", "double"):
                parameters.append(Parameter(words[0], words[-1], is_pointer and "const" not in words))
        yield name, parameters


def behaviour(name: str, parameters: list[Parameter]) -> str:
    """What a function that only launches kernels has to do for its caller."""
    names = [parameter.name for parameter in parameters]
    batch = next((f"*{i}" for i, found in enumerate(names) if found in ("batchSize", "batchCount")), "")
    actions = []
    for index, (kind, parameter, is_output) in enumerate(parameters):
        if is_output and re.search("Create|_createDescr", name) and kind.endswith("_t"):
            actions.append(f"handle@{index}")
        elif is_output and kind in BYTES and HOST_OUTPUT.fullmatch(parameter):
            # cuBLAS has one status for a whole batch of solves, and one for each factorisation.
            is_one = not re.search("(?i)info|nrmF", parameter) or re.match(r"cublas.(getrs|geqrf|gels)", name)
            is_one = (is_one and parameter != "devInfoArray") or "potrsBatched" in name
            actions.append(f"zero@{index}:{BYTES[kind]}{'' if is_one else batch}")
    if re.search("(?i)bufferSize|workEstimation|MakePlan|cufft.*GetSize", name):
        actions.append(f"guess:{family(name).upper()}")
    return " ".join(actions) or "nothing"


def family(name: str) -> str:
    return next((found for found, prefix in FAMILIES.items() if re.match(prefix, name)), "")


def read_list(name: str) -> list[list[str]]:
    path = LISTS / f"{name}.txt"
    return [line.split(" ", 1) for line in path.read_text().splitlines()[1:]] if path.exists() else []


def write_list(name: str, lines: list[str]) -> None:
    (LISTS / f"{name}.txt").write_text(HEADING + "".join(f"{line}\n" for line in sorted(lines)))


def names_in(folder: Path) -> Iterator[str]:
    for library in [*folder.glob("nvidia/*/lib/*.so*"), *folder.glob("torchvision.libs/*.so*")]:
        if LIBRARY.match(library.name):
            yield from symbols(library, "--defined-only")
    for library in [*folder.glob("torch/lib/*.so"), *folder.glob("torchvision/*.so")]:
        yield from symbols(library, "--undefined-only")
    for header in folder.glob("nvidia/*/include/cuda.h"):
        yield from re.findall(r"CUDAAPI\s+(cu\w+)\s*\(", source(header))
    for binding in folder.glob("pynvml.py"):
        yield from re.findall(r'GetFunctionPointer\("(\w+)"\)', binding.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", metavar="SITE_PACKAGES", type=Path, nargs="+")
    folders = parser.parse_args().folders

    functions = {name: "".join(rest) for found in FAMILIES for name, *rest in read_list(found)}
    versions = defaultdict(set, {name: set(map(int, rest.split())) for name, rest in read_list("versions")})
    per_thread = {}
    for folder in folders:
        for name in names_in(folder):
            functions.setdefault(name, "")
        for header in folder.glob("nvidia/*/include/cuda*Typedefs.h"):
            for name, version, suffix in re.findall(r"\*\s*PFN_(\w+?)_v(\d+)(_pt\w+)?\)", source(header)):
                if suffix:
                    per_thread[name] = suffix
                else:
                    versions[name].add(int(version))
    for header in (
        h for f in folders for name in PROTOTYPE_HEADERS for h in f.glob(f"nvidia/*/include/{name}")
    ):
        for name, parameters in prototypes(header):
            if name in functions and ONLY_LAUNCHES.fullmatch(name):
                functions[name] = f"= {behaviour(name, parameters)}"
    # The driver exports a function's second signature as NAME_v2, and so on.
    for name, found in versions.items():
        for symbol in [name, *(f"{name}_v{number}" for number in range(2, len(found) + 1))]:
            functions.setdefault(symbol, "")
            functions.setdefault(symbol + per_thread.get(name, ""), "")

    LISTS.mkdir(exist_ok=True)
    for found in FAMILIES:
        write_list(
            found, [f"{name} {rest}".strip() for name, rest in functions.items() if family(name) == found]
        )
    write_list("versions", [" ".join([name, *map(str, sorted(found))]) for name, found in versions.items()])


if __name__ == "__main__":
    main()
