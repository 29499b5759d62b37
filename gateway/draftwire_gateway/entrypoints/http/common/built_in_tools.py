"""Tools that a client runs, but whose schema only the provider's own models have learnt.

An open model is shown each as a function, whose arguments are the ones that clients expect.
"""

from draftwire_gateway.entrypoints.http.common.json_wire import Json

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}


def _function(description: str, required: Json, **optional: Json) -> tuple[str, Json]:
    schema = {"type": "object", "properties": required | optional, "required": [*required]}
    return description, schema | {"additionalProperties": False}


def _editor(purpose: str, inserted: str, more: dict[str, str], **others: Json) -> tuple[str, Json]:
    commands = {
        "view": "lists the folder or shows the file at `path`. `view_range` is the first and last "
        "line to show, counted from 1, with -1 for the end",
        "create": "writes `file_text` to `path`",
        "str_replace": "puts `new_str` in place of `old_str`, which must be in `path` exactly once",
        "insert": f"adds `{inserted}` after line `insert_line` of `path`, with 0 for the top",
    } | more
    return _function(
        purpose + "".join(f"\n`{name}` {effect}." for name, effect in commands.items()),
        {"command": _TEXT | {"enum": [*commands]}},
        path=_TEXT,
        view_range={"type": "array", "items": _INTEGER, "minItems": 2, "maxItems": 2},
        file_text=_TEXT,
        old_str=_TEXT,
        insert_line=_INTEGER,
        **dict.fromkeys(("new_str", inserted), _TEXT),
        **others,
    )


_EDITS = "Reads and edits text files."
# A key is a tool's type, or else what its type has before the date.
ANTHROPIC_TOOLS = {
    "bash": _function(
        "Runs `command` in a bash shell, which keeps its folder and variables between calls. "
        "`restart` starts a new shell instead.",
        {},
        command=_TEXT,
        restart={"type": "boolean"},
    ),
    "text_editor": _editor(_EDITS, "insert_text", {}),
    **dict.fromkeys(
        ("text_editor_20241022", "text_editor_20250124"),
        _editor(_EDITS, "new_str", {"undo_edit": "takes back the last edit of `path`"}),
    ),
    "memory": _editor(
        "Keeps your notes between conversations, as files under /memories. View that folder before "
        "you start a task, and write down your progress as you go.",
        "insert_text",
        {"delete": "removes `path`", "rename": "moves `old_path` to `new_path`"},
        old_path=_TEXT,
        new_path=_TEXT,
    ),
}
OPENAI_TOOLS = {
    "shell": _function(
        "Runs shell command lines in order, and returns the output of each.",
        {"commands": _TEXTS},
        timeout_ms=_INTEGER | {"minimum": 1},
        max_output_length=_INTEGER | {"minimum": 1},
    ),
    "local_shell": _function(
        'Runs a program. `command` has its name and its arguments, as in ["bash", "-c", "ls"].',
        {"command": _TEXTS},
        env={"type": "object", "additionalProperties": _TEXT},
        working_directory=_TEXT,
        timeout_ms=_INTEGER | {"minimum": 1},
    ),
    "apply_patch": _function(
        "Changes the file at the relative `path`. For the `type` create_file, `diff` is the "
        "file's lines, each after a `+`. For delete_file it is empty. For update_file it is hunks "
        "with no file header or line numbers. A hunk starts with the line `@@`, and each other "
        "line starts with `-` to remove it, `+` to add it, or a space if it is context.",
        {
            "type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": _TEXT,
        },
    ),
}
