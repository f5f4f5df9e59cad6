"""Tell whether the code behind two runs was the same. Nothing here imports the code that it reads."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import pkgutil
import site
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

INSTALL_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())

_first_seen: dict[str, tuple[ModuleSpec | None, str]] = {}


class Source(NamedTuple):
    digest: str
    imports: frozenset[str] = frozenset()
    imports_in_functions: frozenset[str] = frozenset()
    texts: frozenset[str] = frozenset()


def code_digests(names: Iterable[str]) -> dict[str, str]:
    """A digest for each top-level package that the dotted ``names`` lead to, directly or by imports.

    An installed package is known by its list of files. Its imports are followed only inside the subpackage that was
    named, and outside functions, since a large library mentions many optional ones. Any other module is known by its source.
    """
    found: dict[str, set[str]] = defaultdict(set)
    pending = [(name, name) for name in names]
    seen = set()
    while pending:
        name, root = pending.pop()
        named_packages = tuple(f"{spec.parent or spec.name}." for spec in _modules(root)[-1:])
        for spec in _modules(name):
            if not spec.has_location or (spec.name, named_packages) in seen:
                continue
            seen.add((spec.name, named_packages))
            package, path = spec.name.partition(".")[0], Path(str(spec.origin))
            installed = any(map(path.is_relative_to, INSTALL_FOLDERS))
            if installed:
                found[package].update(_release_digests(package))
                if not f"{spec.name}.".startswith(named_packages):
                    continue
            source = _read_source(path, spec.parent)
            found[package].add(f"{spec.name} {source.digest} {_digest_when_imported(spec.name, source.digest)}")
            if not installed and package != "sb3_primaldual":  # the files that we name are our output
                found[package].update(data_digests(source.texts, path.parent))
            pending += [(imported, root) for imported in source.imports]
            pending += [(imported, root) for imported in source.imports_in_functions if not installed]
    return {package: _digest(" ".join(sorted(parts))) for package, parts in sorted(found.items())}


def data_digests(texts: Iterable[str], *folders: Path) -> list[str]:
    """Digests of the files that ``texts`` name, in the working folder or in ``folders``."""
    paths = (os.path.join(folder, text) for folder in (Path(), *folders) for text in texts)
    return sorted({_file_digest(Path(path)) for path in paths if os.path.isfile(path)})


def source_digest(path: Path) -> str:
    """A digest of one Python file, which comments and layout do not change."""
    return _read_source(path, "").digest


def is_importable(module: str) -> bool:
    return module != "__main__" and getattr(sys.modules.get(module), "__spec__", None) is not None


def _digest_when_imported(module: str, digest: str) -> str:
    """A module edited after its import still runs its old code, whose results must not pass for those of the new."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    earlier_spec, earlier_digest = _first_seen.get(module, (None, digest))
    # One that was imported since the last look may have been so before its edit. A reload gives it a new spec.
    still_old = spec is not None and (earlier_spec is spec or earlier_spec is None)
    _first_seen[module] = spec, earlier_digest if still_old else digest
    return _first_seen[module][1]


def _modules(name: str) -> list[ModuleSpec]:
    """The modules along a dotted name, outermost first. The standard library has none: Python's version stands for it."""
    top, *inner = name.split(".")
    if top in sys.stdlib_module_names or (top in sys.modules and not is_importable(top)):
        return []
    specs, spec = [], importlib.util.find_spec(top)
    while spec is not None:
        specs.append(spec)
        finders = map(pkgutil.get_importer, spec.submodule_search_locations or () if inner else ())
        child = ".".join([spec.name, *inner[:1]])
        spec, inner = next(filter(None, (finder.find_spec(child) for finder in finders if finder)), None), inner[1:]
    return specs


def _read_source(path: Path, package: str | None) -> Source:
    if path.suffix != ".py" or not path.is_file():
        return Source(" ".join(data_digests([str(path)])))
    return _parse(path.read_bytes(), package)


@functools.cache
def _parse(content: bytes, package: str | None) -> Source:
    try:
        tree = ast.parse(content)
    except SyntaxError:  # a run that imports it will report that
        return Source(_digest(repr(content)))
    nodes = list(ast.walk(tree))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    in_functions = {inner for node in nodes if isinstance(node, ast.FunctionDef) for inner in ast.walk(node)}
    outer, inner = (frozenset(_imports(part, package)) for part in (set(nodes) - in_functions, in_functions))
    return Source(_digest(ast.dump(tree)), outer, inner, frozenset(texts))


def _imports(nodes: Iterable[ast.AST], package: str | None) -> Iterator[str]:
    parents = package.split(".") if package else []
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(parents):
            start = parents[: len(parents) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)


@functools.cache
def _release_digests(package: str) -> list[str]:
    """From the installer's record, which has a hash of each file. So a reinstall under the same version counts too."""
    digests = []
    for release in map(importlib.metadata.distribution, _distributions().get(package, ())):
        files = [line for line in (release.read_text("RECORD") or "").splitlines() if line.startswith(package) and "=" in line]
        digests.append(_digest(" ".join([release.version, *sorted(line for line in files if ".dist-info/" not in line)])))
    return digests


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:10]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
