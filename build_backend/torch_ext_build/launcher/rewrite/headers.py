"""Rules for a compile that uses torch's headers: macros, the C++ standard and include folders."""

from __future__ import annotations

from ..command import Argument, Command, is_inside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import Files, Rules

_ABI = "_GLIBCXX_USE_CXX11_ABI"
TARGET_VERSION_MACRO = "TORCH_TARGET_VERSION"
_YEARS = {"98": 0, "03": 3, "0x": 11, "11": 11, "1y": 14, "14": 14, "1z": 17, "17": 17, "2a": 20}


def torch_includes(command: Command, rules: Rules, files: Files) -> list[Argument]:
    """Return the options that name torch's include folders."""
    headers = files.resolve(rules["torch_root"] + "/include")
    folders = command.find("-I", "-isystem")
    return [folder for folder in folders if is_inside(files.resolve(folder.value), headers)]


def match_torch(command: Command, rules: Rules, files: Files) -> None:
    """Make a compile's macros, C++ standard and include folders match torch's own build."""
    for argument in command.find("-D", "-std", "-Xcompiler", "switch"):
        before = " ".join(argument.words)
        argument.set_value(_corrected(argument, rules))
        if (after := " ".join(argument.words)) != before:
            command.raises_standard |= "std" in argument.name or "-std=" in after
            needs = f"as torch {rules['torch_version']} needs"
            needs = "for the stable-abi setting" if TARGET_VERSION_MACRO in after else needs
            command.notices.append(f"replaced {before} with {after}, {needs}")
    for name, value in rules["definitions"].items():
        mentions = [m.name for m in command.find("-D", "-U") if m.value.partition("=")[0] == name]
        # A project may turn off a pybind11 macro, but no module loads in the other ABI.
        if not mentions or (name == _ABI and mentions[-1] == "-U"):
            command.append(f"-D{name}={value}")
            if name == _ABI and (mentions or value == "0"):  # 1 is every compiler's default
                needs = f"as torch {rules['torch_version']} needs"
                command.notices.append(f"added -D{name}={value}, {needs}")
    if command.compiles_cxx and rules["standard"] and not command.find("-std"):
        command.raises_standard = True
        command.append(f"-std={'c' if command.is_nvcc else 'gnu'}++{rules['standard']}")
    _prefer_torch_pybind11(command, rules, files)
    named = set(command.values("-I", "-isystem"))
    for folder in rules["include_dirs"]:
        if folder not in named:
            command.append("-isystem", folder)


def _corrected(argument: Argument, rules: Rules) -> str:
    """Return an argument's value with torch's macros and at least torch's C++ standard."""
    value = argument.value
    if argument.name == "-D":
        return _definition(value, rules)
    if argument.name == "-std":
        return _standard(value, rules["standard"])
    if argument.name == "-Xcompiler" or value.startswith("-Wp,"):
        return ",".join(
            " ".join(_forwarded(flag, rules) for flag in part.split(" "))
            for part in value.split(",")
        )
    return value


def _forwarded(text: str, rules: Rules) -> str:
    """Correct one flag inside -Xcompiler or -Wp, and keep any quotes around it."""
    flag = text.strip("'\"")
    if flag.startswith(f"-D{_ABI}"):
        return text.replace(flag, "-D" + _definition(flag[2:], rules))
    if flag.startswith("-std="):
        return text.replace(flag, "-std=" + _standard(flag[5:], rules["standard"]))
    return text


def _definition(text: str, rules: Rules) -> str:
    name, equals, value = text.partition("=")
    wanted = rules["definitions"].get(name)
    # nvcc takes a string's quotes with or without backslashes.
    given = value.replace('\\"', '"') if equals else "1"
    return text if wanted in (None, given) else f"{name}={wanted}"


def _standard(text: str, lowest: int) -> str:
    dialect, plus, year = text.partition("++")
    return f"{dialect}++{lowest}" if plus and _YEARS.get(year, lowest) < lowest else text


def _prefer_torch_pybind11(command: Command, rules: Rules, files: Files) -> None:
    """Put torch's headers before any other pybind11, which could not convert torch's types."""
    searched = [*command.find("-I"), *command.find("-isystem")]
    having = [folder for folder in searched if files.exists(f"{folder.value}/pybind11/pybind11.h")]
    own = [folder for folder in torch_includes(command, rules, files) if folder in having]
    if own and having[0] not in own:
        command.remove(own)  # as -isystem it would stay behind every -I
        command.insert_before(having[0], having[0].name, own[0].value)
