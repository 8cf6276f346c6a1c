import runpy

import pytest

from support import ROOT

uv_variables = runpy.run_path(str(ROOT / "bootstrap.py"))["uv_variables"]


def test_uv_gets_pips_indexes_in_pips_order_of_precedence():
    lines = [
        ":env:.index-url='https://own.example/simple?a=b'",
        "download.no-index='1'",
        "global.extra-index-url='\\nfile:///a\\nfile:///b'",
        "global.find-links='/wheels'",
        "global.index-url='https://other.example/simple'",
        "global.timeout='60'",
        "install.find-links='/c /d'",
    ]
    assert uv_variables("\n".join(lines)) == {
        "UV_INDEX_URL": "https://own.example/simple?a=b",
        "UV_EXTRA_INDEX_URL": "file:///a file:///b",
        "UV_FIND_LINKS": "/c,/d",
        "UV_INDEX_STRATEGY": "unsafe-best-match",
    }


@pytest.mark.parametrize("line", ["global.no-index='true'", ":env:.proxy='proxy.example:80'"])
def test_a_setting_that_uv_would_ignore_leaves_the_install_to_pip(line):
    assert uv_variables(line) is None
