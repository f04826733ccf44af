"""Write api.md from the signatures and docstrings. In the root, run `python -m docs.make_api`.

It reads the source, so the page is the same with every version of Python, JAX and Flax.
"""

import ast
import importlib
import inspect
import operator
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxops

PAGE = Path(__file__).with_name("api.md")
WIDTH = 100

INTRODUCTION = """\
# API reference

<!-- Do not edit. `python -m docs.make_api` writes this page from the docstrings. -->
<!-- fmt:off -->

Every name is under `jaxops`. The tests run all the examples, which assume these imports. One for a
Flax module also assumes that the module has been imported by its name.

```py
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxops
```"""


def _public_names(module: str) -> str:
    names = importlib.import_module(f"jaxops.{module}").__all__
    return " ".join(f"{module}.{name}" for name in names)


FAMILIES = {
    "The GRU": "gru stacked_gru gru_cell gru_init GRUWeights",
    "The LSTM": "lstm stacked_lstm lstm_cell lstm_init lstm_zero_carry LSTMWeights LSTMCarry",
    "Any cell": "recurrent",
    "The block form": "lstm_block_cell lstm_block_time_loop LSTMBlock",
    "Dense layers": "batch_fc add_shared_bias prelu",
    "Activation functions": "sigmoid relu tanh linear ACTIVATIONS Activation",
    "Tables": "embedding_lookup embedding_bag embedding_scatter_add hash_ids",
    "Row-sparse training": "row_sparse table_optimizer update_rows",
    "Sparse matrices": "CSR CSC sparse_matmul sampled_matmul sparse_add_stored sparse_top_k",
    "Scores": "top_k matmul_top_k classification_error softmax sequence_softmax cosine_similarity",
    "Losses": (
        "cross_entropy cross_entropy_with_logits linear_cross_entropy multi_label_cross_entropy"
    ),
    "Reductions and maps": "reduce_sum reduce_max reduce_min apply aggregate",
    "Tensors": "concat add_n fill_any_like fill_zeros_like batch_transpose vol2col col2vol",
    "Implementations": "explain Choice",
    "Porting weights": _public_names("convert"),
    "Flax NNX": _public_names("nnx"),
    "Flax Linen": _public_names("linen"),
}
NAMES = " ".join(FAMILIES.values()).split()


def page() -> str:
    """The text of api.md."""
    contents = ["| Family | Names |", "|---|---|"]
    sections = []
    for family, names in FAMILIES.items():
        links = ", ".join(_link(name, name) for name in names.split())
        contents.append(f"| [{family}](#{anchor(family)}) | {links} |")
        sections.append(f"## {family}")
        for name in names.split():
            sections += [f"### `{name}`", *_describe(name)]
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *sections]) + "\n"


def find(name: str) -> Any:
    """The object that one of `NAMES` stands for."""
    return operator.attrgetter(name)(jaxops)


def anchor(heading: str) -> str:
    """What GitHub puts after the # in a link to this heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _describe(name: str) -> Iterator[str]:
    value = find(name)
    if value is jaxops.ACTIVATIONS:  # A constant has no docstring.
        keys = ", ".join(f'`"{key}"`' for key in value)
        yield _prose(f"A read-only mapping from each of {keys} to its `Activation`.", name)
    elif inspect.isclass(value):
        yield from _describe_class(name, value)
    else:
        function = _parse(value)
        yield _signature(name, _parameters(function))
        yield from _markdown(function, name)


def _describe_class(name: str, cls: type) -> Iterator[str]:
    ours = [_parse(base) for base in reversed(cls.__mro__) if base.__module__.startswith("jaxops")]
    members = [member for base in ours for member in base.body]
    methods = {member.name: member for member in members if isinstance(member, ast.FunctionDef)}
    init = methods.get("__init__")
    yield _signature(name, _parameters(init) if init else _fields(cls, members))
    yield from _markdown(ours[-1], name)
    if cls is jaxops.CSC:
        yield _prose("It has the same members as `CSR`.", name)
        return
    for method in filter(_is_documented, methods.values()):
        decorators = [ast.unparse(decorator) for decorator in method.decorator_list]
        prefix = name if "classmethod" in decorators else ""
        call = "" if "property" in decorators else f"({', '.join(_parameters(method))})"
        summary, *rest = _markdown(method, name)
        yield from [f"**`{prefix}.{method.name}{call}`**\\\n{summary}", *rest]


def _signature(name: str, parameters: list[str]) -> str:
    call = f"jaxops.{name}({', '.join(parameters)})"
    return _fence("py", textwrap.fill(call, WIDTH, subsequent_indent="    "))


def _parse(definition: Any) -> Any:
    return ast.parse(inspect.getsource(definition)).body[0]


def _parameters(function: ast.FunctionDef) -> list[str]:
    """Without their annotations, many of which are private names."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    parameters = ast.unparse(function.args).replace("'", '"').split(", ")
    return [parameter for parameter in parameters if parameter not in ("self", "cls")]


def _fields(record: type, members: list[ast.stmt]) -> list[str]:
    """The parameters of a named tuple or a Linen module. "..." is those of a Flax layer."""
    fields = [
        ast.unparse(node.target) + (f"={ast.unparse(node.value)}" if node.value else "")
        for node in members
        if isinstance(node, ast.AnnAssign)
    ]
    fields = [field.replace("'", '"') for field in fields]
    inherited = next(base for base in record.__mro__ if not base.__module__.startswith("jaxops"))
    return fields if inherited.__name__ in ("tuple", "Module") else ["...", *fields]


def _is_documented(method: ast.FunctionDef) -> bool:
    is_public = method.name == "__call__" or not method.name.startswith("_")
    return is_public and ast.get_docstring(method) is not None


def _markdown(definition: ast.FunctionDef | ast.ClassDef, owner: str) -> Iterator[str]:
    """A docstring in Google's style, paragraph by paragraph."""
    for paragraph in (ast.get_docstring(definition) or "").split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if paragraph.startswith(">>>"):
            yield _fence("pycon", paragraph)
        elif paragraph.startswith(" "):
            yield _fence("text", textwrap.dedent(paragraph))
        elif title in ("Args", "Attributes"):
            items = re.findall(r"^(\S.*?): (.*(?:\n .*)*)", textwrap.dedent(body), re.MULTILINE)
            yield "\n".join(f"- `{key}`: {_prose(text, owner)}" for key, text in items)
        elif title in ("Returns", "Raises"):
            yield f"**{title}:** {_prose(textwrap.dedent(body), owner)}"
        else:
            yield _prose(re.sub("::$", ":", paragraph), owner)


def _prose(text: str, owner: str) -> str:
    """Link the public names, and escape what Markdown would misread, as in [*batch, T]."""
    module = owner.rpartition(".")[0]

    def convert(match: re.Match[str]) -> str:
        if (code := match[1]) is None:
            return f"\\{match[0]}"
        names = [f"{module}.{code}", code.removeprefix("jaxops.")]
        name = next((name for name in names if name in NAMES), owner)
        return match[0] if name == owner else _link(code, name)

    return re.sub(r"`([^`]+)`|[*<]", convert, text)


def _link(text: str, name: str) -> str:
    return f"[`{text}`](#{anchor(name)})"


def _fence(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
