"""The warning filters belong to the process, so lstmext leaves them alone."""

import subprocess
import sys
import warnings

import pytest

# Libraries add filters of their own, so every one that the package names is imported first.
IMPORT_EVERYTHING = """
import ast, contextlib, importlib, pathlib, sys, warnings

package, commands = map(pathlib.Path, sys.argv[1:])
files = {path: ("lstmext", *path.relative_to(package).with_suffix("").parts) for path in package.rglob("*.py")}
files |= {path: ("lstmext", "cli", path.stem) for path in commands.glob("*.py")}
for node in (node for path in files for node in ast.walk(ast.parse(path.read_bytes()))):
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
    for name in names:
        if not name.startswith("lstmext"):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)

before = list(warnings.filters)
for name in sorted(".".join(parts).removesuffix(".__init__") for parts in files.values()):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:  # an extra may be missing
        assert not error.name.startswith("lstmext"), error
    assert warnings.filters == before, name
print(len(files))
"""


def test_no_import_changes_them():
    import lstmext.cli

    command = [sys.executable, "-c", IMPORT_EVERYTHING, *lstmext.__path__, *lstmext.cli.__path__]
    assert int(subprocess.check_output(command)) > 200


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y", "%a %d.%m.%Y %H:%M", "%Y/%m/%d", "%d %b %Y"])
@pytest.mark.parametrize("first_day", [1, 13])
def test_reading_dates_neither_changes_them_nor_warns(form, first_day):
    pd = pytest.importorskip("pandas")
    from lstmext.io.tables import dates

    days = pd.date_range(f"2024-03-{first_day}", periods=15)
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        before = list(warnings.filters)
        (parsed,) = dates.readings(pd.Series(days.strftime(form)))
        assert (parsed.moments == days).all() and dates.pace_of(parsed.moments) == "D"
        assert warnings.filters == before and not raised
