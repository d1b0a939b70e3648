"""Runs a Python config file, lets it import the modules beside it, and reports its errors.

The folder of the most recently loaded config stays at the end of `sys.path`. Loader workers and
imports inside functions need it long after the config has loaded.
"""

import ast
import builtins
import importlib
import importlib.util
import site
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import detectron2
from detectron2.config import LazyConfig
from omegaconf import DictConfig

from classifiers.utils.errors import UserError

_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
        *detectron2.__path__,
    )
]


class _ConfigFolder:
    """The folder of the latest config, and the modules that were imported from it."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self._is_added = False  # false if the user already had the folder on `sys.path`
        self._earlier_modules: set[str] = set()  # imported before the folder was added
        self._modified_times: dict[Path, int] = {}

    def modules(self) -> dict[str, Path]:
        """The file of each imported module that was found through this folder."""
        files = {}
        for name, module in list(sys.modules.items()) if self.path else ():
            file = getattr(module, "__dict__", {}).get("__file__")
            start = f"{self.path}/{name.partition('.')[0]}"
            if isinstance(file, str) and file.startswith((f"{start}.", f"{start}/")):
                files[name] = Path(file)
        return {name: file for name, file in files.items() if _is_user_file(str(file))}

    def switch_to(self, folder: Path) -> None:
        """Makes `folder` importable. Modules of another config, or edited ones, load again."""
        is_edited = any(_modified(file) != time for file, time in self._modified_times.items())
        if self._is_added and (folder != self.path or is_edited):
            packages = {name.partition(".")[0] for name in self.modules()}
            for package in packages - self._earlier_modules:
                for name in [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]:
                    del sys.modules[name]
            sys.path[:] = [entry for entry in sys.path if entry != str(self.path)]
        self._is_added = self._is_added and folder == self.path
        self.path = folder
        if folder not in (Path(entry).resolve() for entry in sys.path):
            sys.path.append(str(folder))  # last, so that it hides no installed package
            self._is_added, self._earlier_modules = True, set(sys.modules)
        importlib.invalidate_caches()

    def record_versions(self) -> None:
        self._modified_times = {file: _modified(file) for file in self.modules().values()}


_config_folder = _ConfigFolder()


def load_python_config(path: Path) -> DictConfig:
    """Runs a user's config file, which may import the modules in its folder.

    Raises:
        UserError: for any error in the file or in what it imports, with the file and the line.
    """
    _config_folder.switch_to(path.resolve().parent)
    original_import = builtins.__import__
    try:
        _refuse_ambiguous_imports(path.resolve())
        return LazyConfig.load(str(path))
    except Exception as error:
        raise UserError(f"{path} cannot be loaded.\n{describe_error(error)}") from None
    finally:
        builtins.__import__ = original_import  # after an error, detectron2 leaves its own in place
        _config_folder.record_versions()


def local_source_file(target: Any) -> Path | None:
    """The file that defines a class or function, if it was imported from beside the config."""
    return _config_folder.modules().get(getattr(target, "__module__", "")) if target else None


def describe_error(error: BaseException) -> str:
    """Formats an error as Python does, but with only the frames of the user's own files."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([frame for frame in frames if _is_user_file(frame.filename)])
    lines += traceback.format_exception_only(error)
    if isinstance(cause := error.__cause__, SyntaxError):  # detectron2's message lacks the line
        lines.append(f"In line {cause.lineno}: {cause.msg}")
    if isinstance(error, ImportError) and error.name and _config_folder.path:
        local_file = _config_folder.path / f"{error.name}.py"
        if local_file.is_file() and error.path and Path(error.path).resolve() != local_file:
            lines.append(f"An installed module has the same name as {local_file}. Rename the file.")
    return "".join(lines).rstrip()


def _refuse_ambiguous_imports(config: Path) -> None:
    """Raises if another of the user's files would be imported in place of one beside `config`."""
    names = set()
    for node in ast.walk(ast.parse(config.read_bytes(), str(config))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    for name in sorted(names):
        local_file = config.with_name(f"{name}.py")
        if local_file == config or not local_file.is_file():
            continue
        spec = importlib.util.find_spec(name)
        is_module = spec and spec.has_location and not spec.submodule_search_locations
        origin = str(spec.origin) if spec and is_module else ""
        if origin and _is_user_file(origin) and not local_file.samefile(origin):
            raise ImportError(f"`{name}` could be {local_file} or {origin}. Rename one of them.")


def _is_user_file(file: str) -> bool:
    path = Path(file).resolve()
    return not file.startswith("<") and not any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def _modified(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0
