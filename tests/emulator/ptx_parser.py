"""PTX text to a flat list of instructions, with calls inlined and every name resolved."""

import re
from collections import ChainMap
from dataclasses import dataclass

import ml_dtypes
import numpy as np

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in ("bu", "uu", "si", "ff")
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
TYPES |= {"pred": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)}
SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
SPECIAL += ["%laneid", "%warpid", "%lanemask_lt", "%dynamic_smem_size", "%carry", "_"]

COMMENT = re.compile(
    r"//.*|/\*[\s\S]*?\*/|^\s*\.(?:version|target|address_size|file|loc)\b.*", re.M
)
FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?[^;{]*([;{])"
)
STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]*;)")
VARIABLE = re.compile(
    r"\.(shared|local|param|const|global)\s+(?:\.align (\d+)\s+)?\.(\w+)\s+(?:\.\w+\s+(?:\d+\s+)?)*"
    r"([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^};]*))?"
)


class KernelError(Exception):
    """A kernel did something that a GPU would fault on, hang on or leave undefined."""


@dataclass(frozen=True)
class Register:
    index: int
    size: int  # bytes
    negated: bool = False


@dataclass(frozen=True)
class Address:
    base: Register | int
    offset: int


@dataclass
class Label:
    pc: int


class CallParameter(int):
    """An argument or result of an inlined call: its offset in the thread's local memory."""


@dataclass
class Instruction:
    text: str
    name: str
    modifiers: list
    operands: list  # Register, Address, Label, a number, or a list of those
    guard: Register | None = None  # only `bra` keeps one: other guards become a branch around

    @property
    def types(self):
        return [TYPES[word] for word in self.modifiers if word in TYPES]

    def choice(self, options, default=None):
        return next((word for word in self.modifiers if word in options), default)


def literal(text):
    if text[:2].lower() in ("0f", "0d"):
        return np.frombuffer(bytes.fromhex(text[2:])[::-1], f"f{len(text) // 2 - 1}")[0]
    return float(text) if "." in text else int(text.rstrip("U"), 0)


class Program:
    """The module's one entry: its `code`, and the `sizes` of its state spaces in bytes."""

    def __init__(self, text):
        self.sizes = {"param": 0, "shared": 0, "local": 0}
        self.registers = len(SPECIAL)
        self.tables = []  # const and global variables, in host memory
        self._functions, self._statements = {}, []
        scope = ChainMap({name: Register(i, 4) for i, name in enumerate(SPECIAL)})
        scope["WARP_SZ"] = 32

        text, entries = COMMENT.sub("", text), []
        while header := FUNCTION.search(text):
            kind, result, name, parameters, opening = header.groups("")
            body, end, depth = [], header.end(), int(opening == "{")
            while depth:
                match = STATEMENT.match(text, end)
                body.append(match[1].rstrip(";"))
                end, depth = match.end(), depth + (match[1] == "{") - (match[1] == "}")
            if kind == "entry":
                entries.append((name, parameters, body[:-1]))
            elif body:
                names = [found[4] for found in VARIABLE.finditer(f"{result},{parameters}")]
                self._functions[name] = names, body[:-1]
            text = text[: header.start()] + ";" + text[end:]
        if len(entries) != 1:
            raise ValueError(f"expected one .entry in the PTX, found {len(entries)}")
        self.name, parameters, body = entries[0]

        # Dynamic shared arrays all start where the static ones end, so they are placed last.
        for found in sorted(VARIABLE.finditer(text + parameters), key=lambda v: v[5] == ""):
            scope[found[4]] = self._allocate(found[1], found)
        self._flatten([*body, "exit"], scope, "exit")
        self.code = [self._resolve(*statement) for statement in self._statements]

    def _allocate(self, space, variable):
        _, align, kind, _, count, values = variable.groups()
        dtype, count = TYPES[kind], 1 if count is None else int(count or 0)
        align, size = max(int(align or dtype.itemsize), 1 if count else 16), count * dtype.itemsize
        if space in self.sizes:
            offset = -(-self.sizes[space] // align) * align
            self.sizes[space] = offset + size
            return offset
        memory = np.zeros(size + align, np.uint8)
        table = memory[-memory.ctypes.data % align :][:size].view(dtype)
        if values:
            numbers = [literal(value.strip()) for value in values.split(",")]
            table[: len(numbers)] = np.array(numbers).astype(dtype)
        self.tables.append(table)
        return table.ctypes.data

    def _flatten(self, body, scope, leave):
        """Append a function's statements, each with its scope; `leave` stands in for `ret`."""
        out, scope = self._statements, scope.new_child()
        for previous, text in zip(["", *body], body, strict=False):
            text = " ".join(text.split())
            if text in ("{", "}"):
                scope = scope.new_child() if text == "{" else scope.parents
            elif text.endswith(":"):
                scope[text[:-1]] = Label(len(out))
            elif found := re.match(r"\.reg ?\.(\w+) (.*)", text):
                for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", found[2]):
                    for suffix in range(int(count)) if count else [""]:
                        scope[f"{name}{suffix}"] = Register(
                            self.registers, TYPES[found[1]].itemsize
                        )
                        self.registers += 1
            elif found := VARIABLE.match(text):
                is_param = found[1] == "param"
                offset = self._allocate("local" if is_param else found[1], found)
                scope[found[4]] = CallParameter(offset) if is_param else offset
            elif text.startswith(".branchtargets"):
                scope[previous[:-1]] = "{" + text.split(" ", 1)[1] + "}"
            elif text and not text.startswith(".pragma"):
                guard, text = re.match(r"(?:@(\S+) )?(.*)", text).groups()
                if text.startswith("bra"):
                    out.append((text, scope, guard))
                    continue
                after = Label(0)
                if guard:
                    opposite = guard[1:] if guard[0] == "!" else "!" + guard
                    out.append(("bra $after", scope.new_child({"$after": after}), opposite))
                if text.startswith("call"):
                    self._inline(text, scope, after)
                else:
                    out.append((leave if text.startswith("ret") else text, scope, None))
                after.pc = len(out)

    def _inline(self, call, scope, after):
        words = re.findall(r"[\w$]+", call.split(" ", 1)[1])
        callee = next((word for word in words if word in self._functions), None)
        if callee is None:
            raise NotImplementedError(f"unsupported PTX instruction: {call}")
        names, body = self._functions[callee]
        arguments = dict(zip(names, [scope[w] for w in words if w != callee], strict=True))
        self._flatten(body, scope.new_child(arguments | {"$return": after}), "bra $return")

    def _resolve(self, text, scope, guard):
        def operand(word):
            word = word.strip()
            if word[0] == "{" or "|" in word:
                return [operand(part) for part in re.split("[,|]", word.strip("{}"))]
            if word[0] == "[":
                base, _, offset = word[1:-1].partition("+")
                return Address(operand(base), int(offset or "0", 0))
            if word[0] == "!":
                return Register(scope[word[1:]].index, 1, negated=True)
            if word[0] in "-0123456789":
                return literal(word)
            if "+" in word:
                return sum(map(operand, word.split("+")))
            if (value := scope.get(word)) is None:
                raise NotImplementedError(f"unknown name {word} in: {text}")
            return operand(value) if isinstance(value, str) else value

        opcode, rest = re.match(r"([\w.:]+)(.*)", text).groups()
        operands = [operand(word) for word in re.findall(r"\{.*?\}|[^,\s][^,]*", rest)]
        if any(isinstance(getattr(each, "base", None), CallParameter) for each in operands):
            opcode = opcode.replace(".param", ".local")
        name, *modifiers = opcode.replace("::cta", "").split(".")
        return Instruction(text, name, modifiers, operands, guard and operand(guard))
