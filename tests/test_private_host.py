import os
import subprocess

import pytest

from support import CHECKOUT

PRIVATE_HOST = CHECKOUT / "scripts/private-host"


@pytest.mark.host
def test_nothing_made_on_a_private_host_outlives_it():
    script = """set -e
        useradd --no-log-init visitor && id visitor
        touch /usr/local/bin/trace /root/trace /home/trace /dev/trace
        cd /tmp && mkdir -p $(printf 'd/%.0s' $(seq 3000))
        sleep 600 &
        exit 7"""
    before = os.listdir("/var/tmp")
    result = subprocess.run([PRIVATE_HOST, "sh", "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (7, "")
    assert "visitor" in result.stdout
    assert subprocess.run(["id", "visitor"], capture_output=True).returncode == 1
    assert not any(
        os.path.exists(f"{folder}/trace") for folder in ("/usr/local/bin", "/root", "/home", "/dev")
    )
    assert os.listdir("/var/tmp") == before


def test_a_private_host_reaps_orphans_and_has_only_loopback(fresh_host, wait_for):
    orphan = fresh_host.root.sh("sh -c 'sleep 0.1 & echo $!'").stdout.strip()
    wait_for(lambda: not fresh_host.path(f"/proc/{orphan}").exists())
    assert [line.split()[0] for line in fresh_host.root.sh("ip -br link show up").stdout.splitlines()] == [
        "lo"
    ]


def test_a_user_has_a_closed_home_and_no_way_into_roots(fresh_host):
    user = fresh_host.add_user("carol", member=False)
    assert user.sh("id -un; stat -c %a .; umask").stdout.split() == [user.name, "700", "0022"]
    assert user.sh("ls /root", check=False).returncode != 0
    fresh_host.root.sh("ls /root")
