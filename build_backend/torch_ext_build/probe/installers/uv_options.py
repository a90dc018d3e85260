"""The options of uv that take a value or have another spelling, over all its commands."""

from __future__ import annotations

from .arguments import Grammar

_OPTIONS = """
    --requirements,--requirement,-r= --constraints,--constraint,-c= --overrides,--override=
    --excludes,--exclude= --build-constraints,--build-constraint,-b= --editable,-e= --python,-p=
    --upgrade,-U --upgrade-package,-P= --reinstall,--force-reinstall --reinstall-package=
    --quiet,-q --verbose,-v --no-cache,--no-cache-dir,-n --target,-t= --prefix= --with,-w=
    --index-url,-i= --find-links,-f= --config-setting,--config-settings,-C= --output-file,-o=
    --allow-insecure-host,--trusted-host= --bounds= --branch= --cache-dir= --cert= --color=
    --config-file= --config-settings-package= --default-index= --directory= --env-file=
    --exclude-newer= --exclude-newer-package= --extra= --extra-index-url= --fork-strategy=
    --format= --group= --index= --index-strategy= --keyring-provider= --link-mode= --marker=
    --no-binary= --no-binary-package= --no-build-isolation-package= --no-build-package=
    --no-editable-package= --no-extra= --no-group= --no-install-package= --no-sources-package=
    --only-binary= --only-group= --optional= --output-format= --package= --prerelease=
    --prerelease-package= --preview-features= --project= --python-platform= --python-preference=
    --python-version= --refresh-package= --resolution= --rev= --tag= --torch-backend=
    --upgrade-group= --with-editable= --with-requirements=
"""
PIP_GRAMMAR = Grammar(_OPTIONS)
# Outside `uv pip`, --no-binary and --editable are flags.
GRAMMAR = Grammar(f"{_OPTIONS} --no-binary --editable", last_command="run")
