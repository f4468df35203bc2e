"""Turns described arguments into Python source. Text only ever becomes a literal or a comment."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

_WIDTH = 100
_INDEX_TYPES = ("torch.int64", "torch.int32")
_NOT_INDICES = re.compile("offset|length|size")


class Undescribed(Exception):
    """Its text names an argument that a script cannot rebuild."""


def can_index(name: str, tensor: Mapping[str, Any]) -> bool:
    return ("entries" in tensor or tensor["dtype"] in _INDEX_TYPES) and not _NOT_INDICES.search(
        name
    )


def is_real(tensor: Mapping[str, Any]) -> bool:
    return "stride" in tensor and bool(re.search("float|complex", tensor["dtype"]))


def dotted(name: str) -> str:
    """An attribute path; a number in it selects from a list of layers."""
    parts = name.split(".")
    if not all(part.isdecimal() or _is_name(part) for part in parts):
        raise Undescribed(f"the name {name!r}")
    return re.sub(r"\.(\d+)", r"[\1]", name)


def _is_name(word: str) -> bool:
    return word.isidentifier() and not keyword.iskeyword(word)


def comment(text: str) -> str:
    return f"# {''.join(c if c.isprintable() else ' ' for c in text)}".strip()


def invocation(start: str, arguments: list[str]) -> list[str]:
    line = f"{start}({', '.join(arguments)})"
    if len(line) <= _WIDTH:
        return [line]
    return [f"{start}(", *(f"    {argument}," for argument in arguments), ")"]


class Writer:
    def __init__(self, variable_device: str = "", in_place: bool = False) -> None:
        self._variable_device = variable_device  # it is written as the variable `device`
        self._in_place = in_place

    def options(self, layer: Mapping[str, Any]) -> list[str]:
        return [f"{dotted(name)}={self.value(value)}" for name, value in layer["options"].items()]

    def value(self, value: Any, fill: str = "") -> str:
        if not isinstance(value, dict):
            return "device" if value and value == self._variable_device else repr(value)
        ((kind, content),) = value.items()
        match kind:
            case "tensor":
                return self.tensor(content, fill)
            case "list" | "tuple" | "slice" | "complex":
                items = ", ".join(self.value(item, fill) for item in content)
                if kind == "tuple":
                    return f"({items},)" if len(content) == 1 else f"({items})"
                return f"[{items}]" if kind == "list" else f"{kind}({items})"
            case "float":
                return f"float({content!r})"
            case "ellipsis":
                return "..."
            case "constant":
                return dotted(content)
            case "generator":
                return f"torch.Generator({self.value(content)})"
            case "layer":
                return f"{dotted(content['name'])}({', '.join(self.options(content))})"
            case "packed":
                return self._packed(content)
        raise Undescribed(f"an argument of the kind {content}")

    def tensor(self, tensor: Mapping[str, Any], fill: str = "") -> str:
        shape, device = tuple(tensor["shape"]), self.value(tensor["device"])
        kind = f"{dotted(tensor['dtype'])}, {device}"
        if "stride" in tensor:
            fill = fill or ("" if is_real(tensor) else "0")
            extras = f", fill={fill}" if fill else ""
            extras += f", offset={tensor['offset']!r}" if tensor["offset"] else ""
            text = f"tensor({shape}, {tuple(tensor['stride'])}, {kind}{extras})"
        else:
            entries, sparse = int(tensor["entries"]), int(tensor["sparse"])
            text = (
                f"torch.sparse_coo_tensor(torch.full({(sparse, entries)}, {fill or 0}),"
                f" torch.ones({(entries, *shape[sparse:])}), {shape},"
                f" dtype={dotted(tensor['dtype'])}, device={device})"
            )
        if tensor["requires_grad"]:
            if not self._in_place:
                return f"{text}.requires_grad_()"
            # Whether autograd allows the change depends on what kind of tensor it is.
            return f"{text}.detach().requires_grad_(){'' if tensor['leaf'] else '.clone()'}"
        return text

    def _packed(self, packed: Mapping[str, Any]) -> str:
        """Sequences of any lengths will do that give as many rows and steps."""
        data, batch, later = packed["data"]["tensor"], packed["batch"], packed["steps"] - 1
        each, spare = divmod(data["shape"][0] - batch, later or 1)
        runs = ((batch, 1), (each + 1, spare), (each, later - spare))
        sizes = " + ".join(f"[{size:d}] * {count:d}" for size, count in runs if count)
        return f"torch.nn.utils.rnn.PackedSequence({self.tensor(data)}, torch.tensor({sizes}))"
