"""Writes the manual's generated pages from the code. Run it with `make docs`.

The commands come from the Typer app, the HTTP API from the OpenAPI document, and the tables of checks from
the rules' own lists. tests/docs fails when a page differs from what this script would write.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import check_meanings
import typer
from fastapi import FastAPI

from splitaudit.cli.main import _program
from splitaudit.judging.rules.v1 import class_checks as classes_1, group_checks as groups_1
from splitaudit.judging.rules.v2 import class_checks as classes_2, group_checks as groups_2, receipt
from splitaudit.judging.rules.v3 import rules as rules_3
from splitaudit.reports.proofs import FIGURES
from splitaudit.service import routes

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py. Change the code or that script, and run `make docs`. -->"


def page(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, blocks)]) + "\n"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table, or nothing if there are no rows."""
    lines = ["| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in row) + " |" for row in rows]
    if not lines:
        return ""
    return "\n".join(["| " + " | ".join(headings) + " |", "|" + "---|" * len(headings), *lines])


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def leaf_commands(command: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields each command that can be run, with its full name, such as `erasure open`."""
    if not hasattr(command, "commands"):
        yield " ".join(path), command
        return
    for name, child in command.commands.items():
        yield from leaf_commands(child, (*path, name))


def is_option(parameter: Any) -> bool:
    return parameter.param_type_name == "option"


def parameter_row(parameter: Any) -> tuple[str, str, str]:
    """Returns how an option or argument is written, its default, and its help."""
    if is_option(parameter):
        name = " / ".join([*parameter.opts, *parameter.secondary_opts])
        if not parameter.is_flag:
            name += " " + (parameter.metavar or "VALUE")
    else:
        name = argument_name(parameter)
    if parameter.required:
        default = "required"
    elif parameter.default is None or parameter.default is False or parameter.default in ("", (), []):
        default = ""
    else:
        default = f"`{parameter.default}`"
    return f"`{name}`", default, parameter.help or ""


def argument_name(parameter: Any) -> str:
    name = (parameter.metavar or parameter.name).strip("[].").upper() + (
        "..." if parameter.nargs == -1 else ""
    )
    return name if parameter.required else f"[{name}]"


def commands_page() -> str:
    program = typer.main.get_command(_program(""))
    commands = dict(sorted(leaf_commands(program), key=lambda pair: pair[0]))
    # A panel of --help that is the same in several commands is printed once, at the end.
    panels = {name: panels_of(command) for name, command in commands.items()}
    shared = shared_panels(panels.values())
    blocks = [
        "To see a command's options in a terminal, run `splitaudit COMMAND --help`. This page has the same "
        "text. The [exit codes](../faults.md#exit-codes) have a page of their own.",
        " · ".join(f"[{name}](#{name.replace(' ', '-')})" for name in commands),
    ]
    headings = ("Argument or option", "Default", "Meaning")
    for name, command in commands.items():
        arguments = [argument_name(parameter) for parameter in command.params if not is_option(parameter)]
        own, links = [], []
        for panel, rows in panels[name].items():
            if shared.get(panel) == rows:
                links.append(f"[{panel}](#options-{panel.lower().replace(' ', '-')})")
            else:
                own += rows
        blocks += [
            f"## {name}",
            f"`{' '.join(['splitaudit', name, *arguments])}`",
            one_line(command.help),
            table(headings, own),
            f"It also takes these groups of options: {', '.join(links)}." if links else "",
        ]
    for panel, rows in shared.items():
        blocks += [f"## Options: {panel}", table(headings, rows)]
    return page("Commands", blocks)


def panels_of(command: Any) -> dict[str, list[tuple[str, str, str]]]:
    """Returns a command's rows by their panel in --help. The main panel has an empty name."""
    panels: dict[str, list[tuple[str, str, str]]] = {}
    for parameter in command.params:
        if not parameter.hidden:
            panels.setdefault(parameter.rich_help_panel or "", []).append(parameter_row(parameter))
    return panels


def shared_panels(commands: Iterable[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    """Returns the commonest rows of each named panel, if more than one command has just those rows."""
    variants: dict[str, list[list[Any]]] = {}
    for panels in commands:
        for panel, rows in panels.items():
            variants.setdefault(panel, []).append(rows)
    commonest = {panel: max(found, key=found.count) for panel, found in variants.items() if panel}
    return {panel: rows for panel, rows in commonest.items() if variants[panel].count(rows) > 1}


def type_name(schema: dict[str, Any]) -> str:
    """Describes a JSON Schema in a few words, with a link if it names an object."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(type_name(choice) for choice in schema["anyOf"])
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if "items" in schema:
        return f"list of {type_name(schema['items'])}"
    if isinstance(schema.get("additionalProperties"), dict):
        return f"map of {type_name(schema['additionalProperties'])}"
    return schema.get("format") or schema.get("type", "any")


def json_schema(message: dict[str, Any]) -> dict[str, Any] | None:
    return message.get("content", {}).get("application/json", {}).get("schema")


def route_blocks(method: str, path: str, operation: dict[str, Any]) -> list[str]:
    facts = [
        f"- Query `{parameter['name']}`: {type_name(parameter['schema'])}"
        for parameter in operation.get("parameters", ())
        if parameter["in"] == "query"
    ]
    if "requestBody" in operation:
        facts.append(f"- Body: {type_name(json_schema(operation['requestBody']))}")
    for status, response in sorted(operation["responses"].items()):
        if status.startswith("2"):
            schema = json_schema(response)
            facts.append(f"- Answers {status}" + (f" with {type_name(schema)}" if schema else ""))
    return [f"### `{method.upper()} {path}`", one_line(operation.get("description")), "\n".join(facts)]


def http_page() -> str:
    app = FastAPI()
    app.include_router(routes.health)
    app.include_router(routes.router)
    document = app.openapi()
    blocks = [
        "To call [the service](../service.md#the-api), send its token as `Authorization: Bearer TOKEN`. "
        "This page is made from the document that it serves at `/openapi.json`. Every refusal is a "
        "[Refusal](#refusal), with its cause in `error`.",
        "## Routes",
    ]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            blocks += route_blocks(method, path, operation)
    blocks.append("## Objects")
    for name, schema in document["components"]["schemas"].items():
        rows = [
            (f"`{field}`", type_name(value), "yes" if field in schema.get("required", ()) else "")
            for field, value in schema.get("properties", {}).items()
        ]
        blocks += [
            f"### {name}",
            one_line(schema.get("description")),
            table(("Field", "Type", "Required"), rows) or type_name(schema),
        ]
    return page("HTTP API", blocks)


def checks_table(checks: Sequence[Any], meanings: dict[str, str]) -> str:
    """Raises KeyError for a check that check_meanings.py does not explain."""
    rows, seen = [], set()
    for check in checks:
        name = check.test.__name__
        rows.append((f"`{name}`", meanings[f"{name} again" if name in seen else name], f"`{check.verdict}`"))
        seen.add(name)
    return table(("Check", "Finds that", "Verdict"), rows)


def limits_table(checks: Sequence[rules_3.Check]) -> str:
    rows = []
    for check in checks:
        name, limit = check.figure.__name__, f"{check.limit:.2f}"
        limit += f", or {check.margin:.2f} above the references" if check.margin else ""
        rows.append((f"`{name}`", FIGURES[name][0].upper() + FIGURES[name][1:], limit, f"`{check.verdict}`"))
    return table(("Check", "Figure", "Limit", "Verdict"), rows)


def checks_page() -> str:
    receipt_rows = [
        (f"`{check.__name__}`", check_meanings.RECEIPT[check.__name__]) for check in receipt.CHECKS
    ]
    return page(
        "Checks",
        [
            "To see why `verify` found a fault, find the check in these tables, which are in the order in "
            "which the checks run. [Measures](measures.md) defines the terms, and says "
            "[how the checks decide](measures.md#how-the-checks-decide).",
            "## A forgotten class",
            limits_table(rules_3.CLASS_CHECKS),
            "## Erased records, or an erased edge",
            limits_table(rules_3.RECORD_CHECKS),
            "## A receipt",
            "`splitaudit check` runs these on the nodes' signed answers in a receipt from `erase`.",
            table(("Check", "Holds when"), receipt_rows),
        ],
    )


def older_checks_page() -> str:
    return page(
        "The checks of rules 1 and 2",
        [
            "To read a verdict that was given under [older rules](older-rules.md), use these tables in place "
            "of [today's](../reference/checks.md).",
            "## Rules 2: a forgotten class",
            checks_table(classes_2.CHECKS, check_meanings.CLASSES),
            "## Rules 2: erased records, or an erased edge",
            checks_table(groups_2.CHECKS, check_meanings.GROUPS),
            "## Rules 1: a forgotten class",
            checks_table(classes_1.CHECKS, check_meanings.CLASSES),
            "## Rules 1: erased records, or an erased edge",
            checks_table(groups_1.CHECKS, check_meanings.GROUPS),
        ],
    )


PAGES = {
    "reference/commands.md": commands_page,
    "reference/http.md": http_page,
    "reference/checks.md": checks_page,
    "appendix/older-checks.md": older_checks_page,
}

if __name__ == "__main__":
    for name, render in PAGES.items():
        (DOCS / name).write_text(render(), encoding="utf-8")
