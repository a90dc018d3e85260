"""The rule for debug information, which nearly doubles the cost of torch's headers."""

from __future__ import annotations

from ..command import Command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import Rules


def follow_setting(command: Command, rules: Rules) -> None:
    """Apply the debug-info setting: add -g if it is on, or else drop Python's own -g."""
    if rules["debug_info"]:
        levels = [s for s in command.values("switch") if s == "-g0" or _is_debug_flag(s)]
        if levels[-1:] in ([], ["-g0"]):
            command.append("-g")
        return
    pythons = [argument.words for argument in command.parse(rules["python_flags"])]
    given = [argument.words for argument in command.arguments]
    # The same -g elsewhere in the command is the project's or the user's.
    for start in range(len(given) if pythons else 0):
        if given[start : start + len(pythons)] == pythons:
            among = command.arguments[start : start + len(pythons)]
            command.remove([a for a in among if a.name == "switch" and _is_debug_flag(a.value)])
            return


def _is_debug_flag(switch: str) -> bool:
    return switch.rstrip("123") in ("-g", "-ggdb") or switch.startswith("-gdwarf")
