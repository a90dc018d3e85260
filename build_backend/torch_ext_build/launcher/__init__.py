"""The launcher, through which every compile, device link and link of a build passes.

It starts once for each command, so it avoids slow imports such as re, json and typing.
"""
