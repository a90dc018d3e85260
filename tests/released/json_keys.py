"""Compares two JSON documents by their keys and the types of their values."""


def keys(value, path=""):
    """Returns entries such as `binaries[].name: string`. A null has a key, but no type."""
    found = {path}
    if isinstance(value, dict):
        return found.union(*(keys(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(keys(item, f"{path}[]") for item in value), [f"{path}: array"])
    kinds = {bool: "boolean", str: "string", int: "number", float: "number"}
    return found if value is None else found | {f"{path}: {kinds[type(value)]}"}


def lost_keys(before, after):
    assert before, "the release has printed nothing to compare"
    return sorted(keys(before) - keys(after))
