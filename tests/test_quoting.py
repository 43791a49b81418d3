import os
import subprocess

import pytest

from agentuser.quoting import quote


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_a_quoted_name_reaches_a_shell_with_the_same_bytes(locale):
    words = [
        "a\u00a0b",
        "\u200b1",
        "\x85",
        "\U000e0001f",
        "caf\u00e9\n",
        "\udcff\udca0",
        "it's\t\\",
        "\x1b[2J",
        "\x7f0",
        "",
    ]
    for word in words:
        assert quote(word).isprintable()
        said = subprocess.run(
            ["/bin/bash", "-c", f"printf %s {quote(word)}"], capture_output=True, env={"LC_ALL": locale}
        )
        assert said.stdout == os.fsencode(word)
