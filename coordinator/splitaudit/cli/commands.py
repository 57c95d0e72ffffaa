"""Turns a function into a command: spreads its groups of options, opens its site, and prints its result."""

import dataclasses
import functools
import gc
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from inspect import Parameter, Signature, signature as signature_of
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

import splitaudit
from splitaudit.cli.accountability import logged
from splitaudit.cli.terminal import progress_bar

if TYPE_CHECKING:
    from splitaudit_common.documents import Document

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
SiteFile = Annotated[Path, Option("--site", metavar="FILE", help="site.toml of the running nodes.")]
OpenSite = Annotated["splitaudit.Site", "from --site"]


class Shown(NamedTuple):
    """Holds a command's result, with the function that prints it for a person."""

    result: "Document"
    render: Callable[[Any], object]  # This is not called if --json was given.
    exit_code: int | None = None  # By default, the result's own exit code is used, or 0 if it has none.


def option(help_text: str, metavar: str | None = None, default: Any = None, names: Sequence[str] = ()) -> Any:
    return Option(default, *names, help=help_text, metavar=metavar)


def required(help_text: str, metavar: str) -> Any:
    return option(help_text, metavar, ...)


def flag(name: str, help_text: str) -> Any:
    return Option(False, name, help=help_text)


@contextmanager
def open_site(path: Path, checkpoint_key: str | None = None) -> Iterator["splitaudit.Site"]:
    # Importing makes many objects and no garbage, and the collector would search them again and again.
    gc.disable()
    site_class = splitaudit.Site
    gc.freeze()
    gc.enable()
    with progress_bar() as progress, site_class(path, progress, checkpoint_key) as site:
        yield site


def as_command(function: Callable[..., Shown | None], full_name: str) -> Callable[..., None]:
    signature = signature_of(function)
    declared = signature.parameters.values()
    groups: dict[str, Any] = {
        param.name: param.annotation for param in declared if dataclasses.is_dataclass(param.annotation)
    }
    parameters = [
        param.replace(annotation=SiteFile) if param.annotation is OpenSite else param
        for param in declared
        if param.name not in groups
    ]
    if signature.return_annotation is Shown and "as_json" not in signature.parameters:
        parameters.append(Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json))
    parameters += [param for group in groups.values() for param in signature_of(group).parameters.values()]

    @functools.wraps(function)
    def command(**given: Any) -> None:
        logging_it = logged(full_name, dict(given))
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        # A user's model may print, and standard output is for the one JSON object.
        with redirect_stdout(sys.stderr if given.get("as_json") else sys.stdout), ExitStack() as stack:
            stack.enter_context(logging_it)
            if any(param.annotation is OpenSite for param in declared):
                given["site"] = stack.enter_context(open_site(given["site"], given.get("checkpoint_key")))
            shown = function(**{name: given[name] for name in signature.parameters})
        if shown is None:
            return
        if given["as_json"]:
            # The JSON is in ASCII, so that no escape sequence reaches a terminal.
            print(json.dumps(shown.result.model_dump(mode="json"), indent=1))
        else:
            shown.render(shown.result)
        sys.exit(getattr(shown.result, "exit_code", 0) if shown.exit_code is None else shown.exit_code)

    command.__signature__ = Signature([param.replace(kind=param.KEYWORD_ONLY) for param in parameters])  # type: ignore[attr-defined]
    command.__annotations__ = {param.name: param.annotation for param in parameters}
    return command
