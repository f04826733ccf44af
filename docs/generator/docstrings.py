"""A Griffe extension for our docstrings, which are written to be read in `help()`."""

import re
from typing import Any

import griffe

_SUBPACKAGES = "convert", "linen", "nnx"
# The classes that derive from these get their constructor from their fields, as a dataclass does.
_RECORDS = "typing.NamedTuple", "flax.linen.Module", "jaxops.linen._stack.Stack"
_DOCTEST_OR_CODE = re.compile(r"(^>>> .*(?:\n.+)*)|`([^`]+)`", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        """Have Griffe work out the signature of a record."""
        if any(getattr(base, "canonical_path", None) in _RECORDS for base in cls.bases):
            dataclass = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))

    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        """Fence the doctests, and link the public names."""

        def to_markdown(match: re.Match[str]) -> str:
            doctest, code = match.groups()
            if doctest:
                return f"```pycon\n{doctest}\n```"
            path = _public_path(code, obj)
            return f"[`{code}`][{path}]" if path else match[0]

        if obj.docstring:
            text = obj.docstring.value.replace("::\n", ":\n")
            obj.docstring.value = _DOCTEST_OR_CODE.sub(to_markdown, text)


def _public_path(code: str, owner: griffe.Object) -> str | None:
    """The other public object that `code` names in the docstring of `owner`, if there is one."""
    root = owner.package
    own = [root[name] for name in _SUBPACKAGES if owner.path.startswith(f"jaxops.{name}.")]
    for module in *own, root, *(root[name] for name in _SUBPACKAGES if f"{name}." in code):
        name = code.removeprefix(f"{module.path}.")
        if name in (module.exports or ()):
            return None if module[name].canonical_path == owner.path else module[name].path
    return None
