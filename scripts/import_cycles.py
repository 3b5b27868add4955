"""Fails if files of one crate import each other in a circle, and names them.

A file imports another if a `use` or a qualified path in it leads, through any re-exports, to an
item that the other defines. Declaring a module or re-exporting from it is no import. Tests and
comments do not count.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

ROOT = Path(__file__).resolve().parent.parent
NOT_CODE = re.compile(r"""//[^\n]*|'(?:\\.|[^'\\])'|r#".*?"#|"(?:\\.|[^"\\])*\"""", re.DOTALL)
TESTS = re.compile(r"^#\[cfg\((?:all\()?test\b[^\n]*\n(?:[^\n]*;$|.*?^\}\)?;?$)", re.M | re.S)
INLINE_MODULE = re.compile(r"^(?:pub\S* )?mod \w+ \{$.*?^\}", re.M | re.S)
USE = re.compile(r"(\bpub(?:\([^)]*\))? )?\buse ([^;<]+);")
QUALIFIED = re.compile(r"(?<![\w:$])\w+(?:::\w+)+")


def paths(tree: str) -> Iterator[tuple[Module, str]]:
    """Each path in the tree of a `use`, with the name that it gets."""
    prefixes = [""]
    for text, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        path, _, alias = (prefixes[-1] + text.strip()).removesuffix("::self").partition(" as ")
        if end == "{":
            prefixes.append(path)
        elif text.strip():
            yield tuple(path.split("::")), alias or path.split("::")[-1]
        if end == "}":
            prefixes.pop()


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[Module, Path] = {}
        self.code: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            names = file.relative_to(source).with_suffix("").parts
            if not any(name.endswith("tests") for name in names):
                module = names[:-1] if names[-1] in ("lib", "main", "mod") else names
                code = TESTS.sub("", NOT_CODE.sub("", file.read_text()))
                self.files[module] = file.relative_to(ROOT)
                self.code[module] = INLINE_MODULE.sub(
                    lambda it: it[0].replace("super::", "self::"), code
                )

    def definer(self, module: Module, path: Module) -> Module | None:
        """The module that defines what `path` means in `module`; `None` in another crate."""
        if not path or path[0] == "*":
            return module
        known = {"crate": (), "self": module, "super": module[:-1]}
        inner = known.get(path[0], (*module, path[0]))
        if inner in self.files and (len(path) > 1 or not self.imported(module, path[0])):
            return self.definer(inner, path[1:])
        if source := self.imported(module, path[0]):
            is_own = source[0] in known or (*module, source[0]) in self.files
            return self.definer(module, source + path[1:]) if is_own and source != path else None
        return module

    def imported(self, module: Module, name: str) -> Module | None:
        """What the file's own `use` items mean by `name`."""
        items = [it for it in USE.finditer(self.code[module]) if it.string[it.start() - 1] == "\n"]
        return next((path for it in items for path, given in paths(it[2]) if given == name), None)

    def imports(self, module: Module) -> set[Module]:
        code = self.code[module]
        used = [path for public, tree in USE.findall(code) if not public for path, _ in paths(tree)]
        body = USE.sub("", code)
        used += [tuple(path.split("::")) for path in QUALIFIED.findall(body)]
        # A file may use what it re-exports.
        exports = (use for public, tree in USE.findall(code) if public for use in paths(tree))
        used += [
            path for path, name in exports if re.search(rf"(?<!mod )\b{re.escape(name)}\b", body)
        ]
        definers = (self.definer(module, path) for path in used)
        return {definer for definer in definers if definer is not None and definer != module}

    def circles(self) -> Iterator[list[Path]]:
        graph = {module: self.imports(module) for module in self.files}
        while True:
            try:
                return TopologicalSorter(graph).prepare()
            except CycleError as error:
                circle = error.args[1][::-1]
                graph[circle[0]].remove(circle[1])
                yield [self.files[module] for module in circle]


def main() -> None:
    circles = [circle for source in ROOT.glob("crates/*/src") for circle in Crate(source).circles()]
    for circle in sorted(circles):
        print(" -> ".join(map(str, circle)))
    if circles:
        sys.exit(f"error: {len(circles)} circles of imports")


if __name__ == "__main__":
    main()
