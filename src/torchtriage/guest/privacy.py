"""Keeps tensor values, secrets and the rest of the environment out of a recording."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

_HIDDEN = "[hidden]"
_ALLOWED_VARIABLES = """
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING
    CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF
    OMP_NUM_THREADS NCCL_DEBUG NCCL_P2P_DISABLE NCCL_IB_DISABLE NCCL_SHM_DISABLE
    NCCL_SOCKET_IFNAME RANK LOCAL_RANK WORLD_SIZE NODE_RANK GROUP_RANK OMPI_COMM_WORLD_RANK
    SLURM_JOB_ID SLURM_STEP_ID SLURM_RESTART_COUNT SLURM_PROCID
""".split()  # noqa: SIM905
_MAX_COMMAND_CHARACTERS = 2000
_SHORTEST_SECRET = 8

_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|auth|(?<=[-_])key|apikey)"
_VALUE = r"""(?:'[^'\n]*'|"[^"\n]*"|[^\s&,)]+)"""
_SECRET_OPTION = re.compile(rf"-[\w.-]{{0,40}}{_SECRET_NAME}", re.I)
_SECRET_ASSIGNMENT = re.compile(rf"[\w.+-]{{0,40}}{_SECRET_NAME}=", re.I)
_SECRET_VARIABLE = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|KEY\b|KEY_|AUTH\b", re.I)
_ANY_VARIABLE = re.compile(rf"(?<![\w.-])([A-Z][A-Z0-9_]{{1,60}})={_VALUE}")
_SECRETS = re.compile(
    rf"""((?:--[\w.-]{{0,40}}{_SECRET_NAME} +|{_SECRET_NAME}(?: ?= ?|['"]: ?)|Bearer )){_VALUE}"""
    r"|(://)[^/\s@]{1,300}(?=@)"
    r"|\b(?:hf_|sk-|gh[pousr]_|github_pat_|AKIA)(?=[\w-]{0,40}(?-i:[A-Z\d]))[\w-]{16,}",
    re.I,
)
_VALUES = re.compile(r"(?<![\w.])(tensor|array)\((?:[\[\d-]|nan|inf|True|False)[^)]*\)?")


def allowed_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _ALLOWED_VARIABLES if name in os.environ}


def without_private(text: str) -> str:
    for name, value in list(os.environ.items()):
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_VARIABLE.search(name):
            text = text.replace(value, _HIDDEN)
    text = _SECRETS.sub(lambda found: (found[1] or found[2] or "") + _HIDDEN, text)
    return _VALUES.sub(r"\1(...)", text)


def command_line(command: Sequence[str]) -> str:
    words = []
    for position, word in enumerate(command):
        if position and _SECRET_OPTION.fullmatch(command[position - 1]) and word[:1] != "-":
            words.append(_HIDDEN)
        elif assignment := _SECRET_ASSIGNMENT.match(word):
            words.append(assignment[0] + _HIDDEN)
        else:
            words.append(shlex.quote(_ANY_VARIABLE.sub(_if_allowed, without_private(word))))
    return " ".join(words)[:_MAX_COMMAND_CHARACTERS]


def _if_allowed(assignment: re.Match[str]) -> str:
    name = assignment[1]
    return assignment[0] if name in _ALLOWED_VARIABLES else f"{name}={_HIDDEN}"
